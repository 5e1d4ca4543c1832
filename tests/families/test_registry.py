"""How a family is found, and that nothing outside families/ knows one."""

import ast
import re
import sys

import pytest

from lit_dreambooth import register_family
from lit_dreambooth.errors import UserError
from lit_dreambooth.families import registry
from lit_dreambooth.families.flow import FlowFamily
from lit_dreambooth.families.sd import StableDiffusion
from lit_dreambooth.weights.opening import open_family
from tests.families.installing import OVIS, install
from tests.families.others import OvisWithOriginalNames
from tests.families.ovis import Ovis
from tests.running import ROOT

PACKAGE = ROOT / "lit_dreambooth"


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    registry._installed.cache_clear()
    yield
    registry._installed.cache_clear()


@pytest.fixture
def ovis(tiny_base):
    return str(tiny_base("ovis"))


def test_a_registered_family_opens_its_pipeline(ovis):
    with pytest.raises(UserError, match=r"OvisImagePipeline.*no installed family.*new-family\.md.*SDXL"):
        open_family(ovis)
    assert register_family(Ovis) is Ovis
    assert type(open_family(ovis)) is Ovis


def test_a_class_that_is_defined_again_replaces_itself(ovis):
    for scale in (1.0, 2.0):

        @register_family
        class Edited(Ovis):
            guidance_scale = scale

    assert open_family(ovis).guidance_scale == 2.0


def test_a_pipeline_has_one_family():
    class Copy(StableDiffusion):
        pass

    with pytest.raises(UserError, match=r"Copy is for StableDiffusionPipeline, which already has .*StableDiffusion\."):
        register_family(Copy)
    register_family(Ovis)
    with pytest.raises(UserError, match=r"OvisImagePipeline, which already has .*ovis\.Ovis"):
        register_family(OvisWithOriginalNames)


class Unfinished(FlowFamily):
    pipelines = ("SomePipeline",)


class WithoutComma(Ovis):
    pipelines = "SomePipeline"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Ovis", "'Ovis' is no subclass of lit_dreambooth.Family"),
        (dict, "is no subclass of lit_dreambooth.Family"),
        (Unfinished, "Unfinished lacks title, guidance_scale, embed(), embedding_shapes(), predict()."),
        (WithoutComma, "WithoutComma.pipelines is 'SomePipeline'. Give a tuple"),
    ],
)
def test_what_is_no_whole_family_is_refused(given, message):
    with pytest.raises(UserError, match=re.escape(message)):
        register_family(given)


def test_an_entry_points_module_may_also_register_its_family(ovis, tmp_path):
    code = "import lit_dreambooth, tests.families.ovis as k\nOvis = lit_dreambooth.register_family(k.Ovis)"
    (tmp_path / "registers_too.py").write_text(code)
    install(tmp_path, ovis="registers_too:Ovis")()
    assert type(open_family(ovis)) is Ovis


def test_two_packages_for_one_pipeline_are_both_named(ovis, tmp_path):
    install(tmp_path, "first", ovis=OVIS)
    install(tmp_path, "second", ovis="tests.families.others:OvisWithOriginalNames")()
    with pytest.raises(UserError, match="may have only one family") as refused:
        open_family(ovis)
    assert sorted(re.findall(r"of the package (\w+)", str(refused.value))) == ["first", "second"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("no_such_module:Ovis", "cannot be loaded (ModuleNotFoundError"),
        ("tests.families.ovis:Gross", "cannot be loaded (AttributeError"),
        ("tests.families.ovis", "is no subclass"),
    ],
)
def test_a_broken_entry_point_is_named_and_stops_no_other_family(ovis, tiny_base, tmp_path, monkeypatch, target, cause):
    install(tmp_path, ovis=target)()
    with pytest.raises(UserError, match=rf"`ovis = {target}` of the package ovis-family.*{re.escape(cause)}"):
        open_family(ovis)
    warnings = []
    monkeypatch.setattr(registry.log, "warning", warnings.append)
    for _ in range(2):
        assert type(open_family(str(tiny_base("sd1")))) is StableDiffusion
    assert len(warnings) == 1
    assert cause in warnings[0]


FAMILY_MODULES = (
    r"families\.(clip|language_\w+|flow|sd|sd3|sdxl|flux\d?|z_image|qwen\w+|krea2|published|original_names)\b"
)
FAMILY_WORDS = (
    r"(?i:(\b|_)t5)|\bclips\b|CLIP(Text|Token|Encoder)|text_encoder_\d|text_model\.|AutoencoderKL|latent_dist|"
    r"tiled_decode|scaling_factor|shift_factor|latent_scale|latent_shift|configs\['vae'\]"
)


def family_knowledge(source):
    """Gives what the code says of certain models. Comments and docstrings may name them."""
    tree = ast.parse(source)
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
        if isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    text = "\n".join([ast.unparse(tree), *imported])
    return [match[0] for match in re.finditer(f"{FAMILY_WORDS}|{FAMILY_MODULES}", text)]


@pytest.mark.parametrize(
    "line",
    [
        "frozen = name == family.t5",
        "from lit_dreambooth.families import clip",
        "from transformers import CLIPTokenizer",
        "moments = vae.encode(x).latent_dist",
        'widths = family.configs["vae"]',
    ],
)
def test_knowledge_of_a_family_is_noticed(line):
    assert family_knowledge(line)
    assert not family_knowledge(f'"""{line} """')


def test_nothing_outside_families_knows_clip_t5_or_the_vaes_class():
    """Only the readers of published weights and of other trainers' settings do."""
    exempt = ("families", "weights", "convert")
    files = [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in exempt]
    found = {str(file.relative_to(PACKAGE)): family_knowledge(file.read_text()) for file in files}
    assert "model/frozen.py" in found
    assert not {file: words for file, words in found.items() if words}
