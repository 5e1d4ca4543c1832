"""Settings come inside scripts and from web pages. They are read, or the true cause is named."""

import re

import pytest

from lit_dreambooth.errors import UserError
from tests.convert.converting import convert

JOB = """job: extension
config:
  name: mine
  process:
    - type: sd_trainer
      datasets:
        - folder_path: img
      train:
        steps: 70
"""
TOML = 'pretrained_model_name_or_path = "m"\ntrain_data_dir = "img"\nmax_train_steps = 70\n'
JSON = '{\n  "training_method": "LORA",\n  "base_model_name": "m",\n  "concepts": [{"path": "img"}]\n}\n'
DATA = '[[datasets]]\nresolution = 640\n[[datasets.subsets]]\n# the dog\'s photos\nimage_dir = "$IMAGES"\n'
TRAIN = "accelerate launch train_network.py --network_module networks.lora --dataset_config"


@pytest.mark.parametrize("name", ["a_sh", "a"])
@pytest.mark.parametrize(
    "script",
    [
        f"cat > d.toml <<EOF\n{DATA}EOF\n{TRAIN} d.toml",
        f'OUT=/x\ncat << END >"$OUT/d.toml"\n{DATA}END\n{TRAIN}="$OUT/d.toml"',
        f"tee x/d.toml > /dev/null <<EOF\n{DATA}EOF\ncd x\n{TRAIN} ./d.toml",
        f"if true; then\n\tcat >d.toml <<-EOF\n\t{DATA}\tEOF\nfi\n{TRAIN} d.toml",
        f"cat > d.toml <<EOF\n{DATA[:30]}EOF\ncat >> d.toml <<EOF\n{DATA[30:]}EOF\n{TRAIN} d.toml",
        f"cat > p.txt <<EOF\na dog's day\nEOF\ncat > d.toml <<EOF\n{DATA}EOF\n{TRAIN} d.toml",
        f"sbatch <<JOB\ncat > d.toml <<EOF\n{DATA}EOF\n{TRAIN} d.toml\nJOB",
    ],
)
def test_a_here_document_is_the_file_that_it_writes(tmp_path, name, script):
    (tmp_path / "d.toml").write_text(DATA.replace("640", "768"))  # An earlier run left this.
    found, text = convert(tmp_path, **{name: f"IMAGES=img\n{script}\n"})
    assert (found["data.instance_data"], found["data.resolution"]) == ("img", 640)
    assert "To run it" not in text


def test_a_quoted_here_document_is_not_expanded(tmp_path):
    found, text = convert(tmp_path, a=f"IMAGES=img\ncat > d.toml <<'EOF'\n{DATA}EOF\n{TRAIN} d.toml")
    assert found["data.instance_data"] == "$IMAGES" and "only the shell knows: $IMAGES in d.toml" in text


def test_a_script_may_write_all_of_the_settings(tmp_path):
    found, _ = convert(tmp_path, a=f"cat > job.yaml <<EOF\n{JOB}EOF\npython run.py job.yaml")
    assert found["trainer.max_steps"] == 70
    launcher = "cat > ~/.cache/huggingface/accelerate/default_config.yaml <<EOF\nnum_processes: 2\nEOF"
    found, _ = convert(
        tmp_path, a=f"{launcher}\ncat > t.toml <<EOF\n{TOML}EOF\naccelerate launch train_db.py --config_file t.toml"
    )
    assert (found["trainer.max_steps"], found["trainer.devices"]) == (70, 2)


@pytest.mark.parametrize(("suffix", "content"), [("yaml", JOB), ("toml", TOML), ("json", JSON)])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_markdown_code_block_is_read(tmp_path, suffix, content, is_named):
    found, _ = convert(tmp_path, **{f"a_{suffix}" if is_named else "a": f"\n```{suffix}\n{content}```\n"})
    assert found["data.instance_data"] == "img"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a_yaml": JOB.replace("  name", "\tname")}, "a.yaml, line 3, has a tab"),
        ({"a_yaml": JOB.replace("  ", "\u00a0\u00a0")}, "line 3, has a no-break space"),
        ({"a_yaml": JOB.replace("        steps", "      \u00a0\u00a0steps")}, "line 9, has a no-break space"),
        ({"a_toml": TOML.replace("steps =", "steps\u00a0=")}, "line 3, has a no-break space"),
        ({"a_json": JSON.replace("  ", "\u00a0 ")}, "line 2, has a no-break space"),
        ({"a_yaml": f"My config:\n```yaml\n{JOB}```"}, "line 2, has a Markdown fence"),
        ({"a_toml": f"{TOML}```\n"}, "line 4, has a Markdown fence"),
        ({"a_toml": TOML.replace('"img"', "\u201cimg\u201d")}, "line 2, has curly quotes"),
        ({"a_toml": TOML.replace("img", r"C:\Users\me")}, "line 2, has a Windows path"),
        ({"a_toml": f"```toml\n{TOML}max_train_steps = 1\n```"}, "at line 5: Cannot overwrite a value"),
        ({"a": f"cat > d.toml <<EOF\n{DATA.replace('640', '$1')}EOF\n{TRAIN} d.toml"}, "give the TOML file"),
        ({"a": f"echo '[general]\n[[datasets]]' > d.toml\n{TRAIN} d.toml"}, "d.toml is named, but is not here"),
        ({"a": f"cat > d.toml <<EOF\n{DATA}EOF\npython wan_train.py --dataset_config d.toml"}, "calls wan_train.py"),
    ],
)
def test_the_true_cause_is_named(tmp_path, files, said):
    with pytest.raises(UserError, match=re.escape(said)):
        convert(tmp_path, **files)


def test_a_syntax_error_does_not_quote_a_secret(tmp_path):
    with pytest.raises(UserError, match="line 10") as raised:
        convert(tmp_path, a_yaml=f"{JOB}token: s3cr3t: x\n")
    assert "s3cr3t" not in str(raised.value)


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_APIKEY", "DB_PASSWD", "GOOGLE_CREDENTIALS"])
def test_secrets_are_told_by_the_rule_of_every_other_writer(tmp_path, name):
    _, text = convert(tmp_path, a=f"MODEL_NAME=m\nINSTANCE_DIR=img\n{name}=s3cr3t")
    assert f"{name}: a secret is never copied" in text and "s3cr3t" not in text
    _, text = convert(tmp_path, a_toml=f'{TOML}{name.lower()} = "s3cr3t"')
    assert f"{name.lower()}: a secret is never copied" in text
