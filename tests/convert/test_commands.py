"""`convert` reads what users have, and what it prints trains."""

import json
import re
import shutil

import pytest

from lit_dreambooth.errors import UserError
from tests.convert.converting import convert, differences
from tests.running import ROOT, flags, report

BASIC = "train_dreambooth.py --pretrained_model_name_or_path m --instance_data_dir=in --instance_prompt 'a sks dog'"


@pytest.fixture(scope="module")
def cases():
    if not (folder := ROOT.parent / "shared/cases").is_dir():
        pytest.skip("needs the users' cases in ../shared/cases")
    return folder


@pytest.mark.parametrize(
    ("files", "family", "ranks", "expected"),
    [
        (["two_a100.sh", "two_a100.yaml"], "sd1", 2, ["global_batch_size: 2 ", "devices: [5, 6]", "max_steps: 750"]),
        (["four_16gb.sh"], "sd1", 2, ["strategy: fsdp", "global_batch_size: 16 ", "ema_decay: 0.9999", "Megatron-LM"]),
        (["sdxl_buckets.toml"], "sdxl", 1, ["global_batch_size: 48 ", "repeats: 2", "train_text_encoder: false"]),
        (["vertex.env"], "sd1", 1, ["gs://example-bucket/run", "num_class_images: 56", "learning_rate: 1.0e-06"]),
    ],
)
def test_each_case_converts_and_trains(
    command, cases, tiny_base, mixed_photos, tmp_path, files, family, ranks, expected
):
    text = command("convert", *(cases / name for name in files)).wait().succeeded().stdout
    assert all(part in text for part in expected) and "not-a-real-token" not in text
    given = "".join((cases / name).read_text() for name in files if name.endswith((".sh", ".toml")))
    assert all(name in text for name in re.findall(r"(?m)(?:--|^)([a-z_]+) ?=(?!0\s)", given))
    (tmp_path / "config.yaml").write_text(text)
    photos = mixed_photos
    if "train_text_to_image.py" in given:  # That script reads its captions from a metadata file.
        photos = shutil.copytree(mixed_photos, tmp_path / "photos", ignore=shutil.ignore_patterns("*.txt"))
        rows = [json.dumps({"file_name": file.name, "text": "a thing"}) for file in photos.iterdir()]
        (photos / "metadata.jsonl").write_text("\n".join(rows))
    small = {"model.base": tiny_base(family), "data.instance_data": photos, "data.resolution": 32}
    small |= {"data.bucket_step": 8, "data.min_bucket_size": 16, "data.max_bucket_size": 64, "data.class_data": None}
    small |= {
        "data.num_class_images": 2,
        "model.class_image_steps": 1,
        "samples.prompts": [],
        "output_dir": tmp_path / "run",
    }
    small |= {"trainer.accelerator": "cpu", "trainer.max_steps": 2, "trainer.precision": "32-true"}
    command("fit", "--config", tmp_path / "config.yaml", *flags(small), ranks=ranks).wait().succeeded()
    assert report(tmp_path / "run")["steps"] == 2


def test_the_scripts_defaults_hold_where_the_user_was_silent(tmp_path):
    found, _ = convert(tmp_path, a=f"python {BASIC}")
    expected = {
        "model.learning_rate": 5e-6,
        "data.global_batch_size": 4,
        "trainer.max_epochs": 1,
        "data.random_crop": True,
    }
    assert expected.items() <= found.items() and "model.warmup_steps" not in found
    found, _ = convert(
        tmp_path, a=f"python {BASIC.replace('.py', '_lora_sdxl.py')} --train_text_encoder --lr_scheduler=cosine"
    )
    expected = {"model.lora_rank": 4, "model.text_encoder_learning_rate": 5e-6, "model.warmup_steps": 500}
    assert expected.items() <= found.items() and found["data.resolution"] == 1024


@pytest.mark.parametrize("script", ["_lora", "_sd3", "_lora_sd3", "_flux", "_lora_flux"])
def test_each_scripts_config_trains(command, tiny_base, mixed_photos, tmp_path, script):
    base = tiny_base(script.rpartition("_")[2].replace("lora", "sd1"))
    words = f"train_dreambooth{script}.py --pretrained_model_name_or_path {base} --instance_data_dir {mixed_photos}"
    found, text = convert(tmp_path, a=f"accelerate launch --cpu {words} --resolution 32 --output_dir {tmp_path}/run")
    assert ("model.lora_rank" in found) == ("lora" in script)
    (tmp_path / "config.yaml").write_text(text)
    command("fit", "--config", tmp_path / "config.yaml", "--samples.prompts=[]").wait().succeeded()
    assert report(tmp_path / "run")["steps"] == 2


def test_batches_and_rates_count_the_processes(tmp_path):
    launch = (
        "accelerate launch --num_processes 4 --num_machines 2 --use_deepspeed --zero_stage 3 --offload_param_device cpu"
    )
    found, _ = convert(tmp_path, a=f"{launch} {BASIC} --train_batch_size 2 --gradient_accumulation_steps 3 --scale_lr")
    assert (found["data.global_batch_size"], found["model.learning_rate"]) == (24, pytest.approx(1.2e-4))
    assert (found["trainer.devices"], found["trainer.num_nodes"]) == (2, 2)
    assert found["trainer.strategy"] == "deepspeed_stage_3_offload"


def test_kohyas_ways_of_counting(tmp_path):
    settings = """
        pretrained_model_name_or_path = "m"
        network_module = "networks.lora"
        lr_scheduler = "cosine"
        lr_warmup_steps = 100
        optimizer_args = ["weight_decay=0.1", "betas=(0.9, 0.99)"]
        clip_skip = 2
        huggingface_token = "s3cr3t"
    """
    data = """
        [[datasets]]
        batch_size = 4
        resolution = [512, 768]
        subsets = [{image_dir = "a", class_tokens = "sks dog", num_repeats = 9}, {image_dir = "b"},
                   {image_dir = "reg", is_reg = true, class_tokens = "dog"}]
    """
    found, text = convert(
        tmp_path, a_toml=settings, b_toml=data, c_yaml="distributed_type: MULTI_GPU\nnum_processes: 2"
    )
    expected = {"data.global_batch_size": 4, "model.warmup_steps": 50, "model.lora_rank": 4, "model.lora_alpha": 1}
    expected |= {"trainer.max_steps": 1600, "data.class_prompt": "dog", "data.resolution": 624, "data.buckets": False}
    assert expected.items() <= found.items()
    assert found["data.subjects"] == [
        {"instance_data": "a", "instance_prompt": "sks dog", "repeats": 9},
        {"instance_data": "b"},
    ]
    assert found["model.optimizer_args"] == {"weight_decay": 0.1, "betas": [0.9, 0.99]}
    assert found["model.clip_skip"] == 2 and "s3cr3t" not in text


@pytest.mark.parametrize(
    "script",
    [
        'P="a sks dog"; D=in\npython train_dreambooth.py --instance_prompt="$P" \\\n'
        "  --instance_data_dir=${D} > log 2>&1 &",
        "!accelerate launch train_dreambooth.py \\ \r\n # --seed 1 \\\r\n"
        " --instance_prompt “a sks dog” --instance_data_dir in",
        'python C:\\x\\train_dreambooth.py ^\n --instance_prompt "a sks dog" ^\n --instance_data_dir in',
        'cd x && python train_dreambooth.py --instance_prompt a\\ sks" dog"\n'
        '  --instance_data_dir "${DIR:-in}" # why\n',
        f"python {BASIC}".encode("utf-16"),
    ],
)
def test_commands_as_people_paste_them(tmp_path, script):
    found, _ = convert(tmp_path, a=script)
    assert (found["data.instance_prompt"], found["data.instance_data"]) == ("a sks dog", "in")
    assert "seed_everything" not in found


def test_nothing_is_run_dropped_or_leaked(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "s3cr3t")
    more = f"--output_dir $(touch {tmp_path}/ran) --hub_token hf_{'x' * 30} --new_option 3 --validation_prompt=$SECRET"
    _, text = convert(tmp_path, a=f"touch {tmp_path}/ran\npython {BASIC} {more}")
    assert not (tmp_path / "ran").exists() and "xxxx" not in text and "s3cr3t" not in text
    assert "--new_option" in differences(text) and "To run it: fill in" in text


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("python train_controlnet.py --a 1", "train_controlnet.py"),
        ("hello", "no training command"),
        (f"python {BASIC} --seed 'x", "never closed"),
        (f"python {BASIC} --learning_rate fast", "--learning_rate is 'fast'"),
        (f"accelerate launch --config_file gone.yaml {BASIC}", "gone.yaml"),
        (f"python {BASIC}\npython {BASIC}", "one run at a time"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, said):
    with pytest.raises(UserError, match=re.escape(said)):
        convert(tmp_path, a=content)


@pytest.mark.parametrize(
    ("launch", "said"),
    [
        ("--use_megatron_lm --megatron_lm_pp_degree 2", "strategy: pipeline"),
        ("--num_machines 2", "sends only activations"),
    ],
)
def test_a_transformer_is_offered_a_pipeline(command, tmp_path, launch, said):
    options = "--pretrained_model_name_or_path some/model --instance_data_dir in --instance_prompt sks"
    texts = {}
    for script in ("train_dreambooth_flux.py", "train_dreambooth.py"):
        (tmp_path / "run.sh").write_text(f"accelerate launch --num_processes 2 {launch} {script} {options}")
        texts[script] = command("convert", tmp_path / "run.sh").wait().succeeded().stdout
    assert [said in " ".join(text.replace("#", "").split()) for text in texts.values()] == [True, False]
