"""A new kind of attachment is one row. A process of its own adds it, since the index is laid out on import."""

import json
import subprocess
import sys

from lit_dreambooth.cli.commands import pack
from tests.data.fakes import encoded, folder_of, indexed, photos, picture
from tests.running import ROOT

WITH_SKETCHES = """
import json, os, sys
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.sources.attachments import KINDS, Kind

KINDS["sketch"] = Kind((".sketch",), decoding.examine, lambda size, image_size: None, decoding.whole)

from lit_dreambooth.cli.commands import pack
from tests.data.fakes import indexed

os.chdir(sys.argv[1])
pack.main(["set", "pack"])
found = {}
for source in ("earlier-pack", "set", "pack", "pack/000000.tar"):
    if source.endswith(".tar"):
        os.remove("pack/lit-dreambooth.index")
    data = indexed(source)
    samples = data.instances
    sketches = {samples.key(row): samples.read(row, data.store, "sketch").hex() for row in range(len(samples))}
    found[source] = {"sketches": sketches, "fingerprint": data.instances_fingerprint, "summary": data.summary()}
print(json.dumps(found))
"""


def test_a_second_kind_is_found_packed_and_read_and_changes_no_earlier_fingerprint(tmp_path):
    sketch = encoded(picture(7, (64, 16)))
    folder_of(tmp_path / "set", {"a.png": None, "a.mask.png": None, "a.sketch.png": sketch, "b.png": None})
    pack.main([str(photos(tmp_path / "plain", 2)), str(tmp_path / "earlier-pack")])
    said = subprocess.check_output([sys.executable, "-c", WITH_SKETCHES, tmp_path], cwd=ROOT, text=True)
    found = json.loads(said.splitlines()[-1])

    assert found["set"]["sketches"] == {"a.png": sketch.hex(), "b.png": ""}
    assert found["set"]["summary"][0].endswith("1 with a mask, 1 with a sketch")
    assert found["set"] == found["pack"] == found["pack/000000.tar"]
    assert found["earlier-pack"]["fingerprint"] == indexed(tmp_path / "earlier-pack").instances_fingerprint
