"""Tensors from files, and the literals that say where elements lie."""

import json
import pickle
import struct
import subprocess
import zipfile

import numpy
import pytest
from support import again, outcome, result, usage_error

SAVE = """
import collections, torch
plain = torch.arange(1.0, 7).reshape(2, 3)
columns = plain.t().contiguous().t()
torch.save(plain, "one.pt")
torch.save({"a": {"b:c": [torch.nn.Parameter(columns)]}, "half": plain.half(), "step": 3}, "nested.pt")
torch.save(collections.OrderedDict(other=torch.ones(9), x=columns), "old.pth", _use_new_zipfile_serialization=False)
module = torch.nn.Sequential(torch.nn.Linear(3, 2))
module[0].weight.data = plain
torch.save(module, "module.pt")
torch.jit.script(module).save("script.pt")
kinds = {"view": torch.arange(-3.0, 9)[4:10].view(2, 3), "f8": plain.to(torch.float8_e4m3fn), "c": plain.cfloat()}
kinds.update(q=torch.quantize_per_tensor(plain, 0.5, 3, torch.quint8), u16=plain.to(torch.uint16))
torch.save({**kinds, "sparse": plain.to_sparse(), "conj": plain.cfloat().conj()}, "kinds.pt")
torch.serialization.set_crc32_options(False)
torch.save(plain, "no-crc.pt")
"""


@pytest.fixture(scope="module")
def saved(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved:tensors")
    subprocess.run([python, "-c", SAVE], cwd=folder, check=True)
    plain = numpy.arange(1, 7, dtype="<f4")
    header = {
        "__metadata__": {"format": "pt"},
        "first": {"dtype": "I64", "shape": [1], "data_offsets": [0, 8]},
        "w.x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [8, 32]},
    }
    text = json.dumps(header).encode() + b"   "
    (folder / "two.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(8) + plain.tobytes())
    numpy.save(folder / "x.npy", plain.reshape(2, 3))
    return folder


def values_seen(faulty, *tensors, **options):
    """For each tensor, a sum that depends on the order of its values, and its last stride."""
    message = result(f"op faulty::show '[{','.join(tensors)}]'", *faulty, **options)["findings"][0]["message"]
    return message.split("last output was: ")[1].split()[-len(tensors) :]


def test_npy_files_give_their_values_in_any_order_endianness_and_version(faulty, tmp_path):
    plain = numpy.arange(1, 7).reshape(2, 3)
    arrays = [plain.astype(t) for t in ("<f4", ">f8", "<f2", "u1", ">i2", "<i8", ">c8")] + [numpy.asfortranarray(plain)]
    for i, array in enumerate(arrays):
        with open(tmp_path / f"{i}.npy", "wb") as file:
            numpy.lib.format.write_array(file, array, version=(i % 3 + 1, 0))
    seen = values_seen(faulty, "f32:2x3=1,2,3,4,5,6", *(f"@{tmp_path}/{i}.npy" for i in range(len(arrays))))
    assert seen == ["56/1"] * (len(arrays) + 1)


def test_saved_tensors_keep_their_values_and_strides(faulty, saved):
    rows = ["one.pt", "no-crc.pt", "nested.pt:half", "module.pt:0.weight", "script.pt:0.weight", "two.safetensors:w.x"]
    rows += [f"kinds.pt:{key}" for key in ("view", "f8", "c", "q", "u16")]
    columns = ["nested.pt:a.b:c.0", "old.pth:x"]
    seen = values_seen(faulty, *(f"@{name}" for name in rows + columns), cwd=saved)
    assert seen == ["56/1"] * len(rows) + ["56/2"] * len(columns)


def test_modifiers_work_on_files_and_stay_in_the_again_line(faulty, saved):
    files = ["x.npy:transposed", "one.pt:strided", "old.pth:x:contiguous", "two.safetensors:w.x:strides1x5:byteoffset2"]
    assert values_seen(faulty, *(f"@{name}" for name in files), cwd=saved) == ["56/2", "56/2", "56/1", "56/5"]
    for name in [*files, "old.pth:x"]:
        one = result(f"op aten::neg @{name}", cwd=saved)
        assert one["params"]["args"] == again(one)["params"]["args"] == [f"@{saved}/{name}"]


def test_no_code_runs_from_a_file(saved, tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with zipfile.ZipFile(tmp_path / "code.pt", "w") as archive:
        archive.writestr("code/data.pkl", pickle.dumps({"x": Maker()}))
    assert "holds no tensor" in usage_error("op aten::neg @code.pt", cwd=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_file_that_cannot_be_used_says_why(saved, tmp_path):
    numpy.save(tmp_path / "text.npy", numpy.array(["a"]))
    numpy.savez(tmp_path / "many.npz", numpy.ones(2))
    for name in ("x.npy", "one.pt", "old.pth", "two.safetensors"):
        (tmp_path / f"cut-{name}").write_bytes((saved / name).read_bytes()[:-10])
    (tmp_path / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty.pt").touch()
    (tmp_path / "flipped.pt").write_bytes((saved / "one.pt").read_bytes().replace(b"cpu", b"cpv"))
    for name, why in {
        "text.npy": "dtype",
        "many.npz": "zip",
        "gone.npy": "No such",
        "cut-x.npy": "cut short",
        "cut-one.pt": "cut short",
        "cut-two.safetensors:w.x": "cut short",
        "flipped.pt": "damaged",
        "lfs.pt": "git lfs pull",
        "empty.pt": "is not a .npy",
        f"{saved}/nested.pt": "add :KEY with one of a.b:c.0, half",
        f"{saved}/nested.pt:hlaf": "did you mean half",
        f"{saved}/kinds.pt:sparse": "not a dense one",
        f"{saved}/kinds.pt:conj": "resolve_conj",
        f"{saved}/one.pt:nnz3": "not one of a file's modifiers",
    }.items():
        assert why in usage_error(f"op aten::neg @{name}", cwd=tmp_path), name


def test_literals_take_strides_offsets_and_float8(faulty):
    literals = ["f32:2x3:strides1x4", "f32:2x3:offset5", "f64:2x3:byteoffset3", "f8e4m3fn:2x3", "float8_e5m2fnuz:2x3"]
    seen = values_seen(faulty, *(f"{literal}=1,2,3,4,5,6" for literal in literals), "f32:2x3:strides1x0=1,2")
    assert seen == ["56/4", "56/1", "56/1", "56/1", "56/1", "27/0"]
    assert "2 dimensions and 1 stride" in usage_error("op aten::neg f32:2x3:strides1")


def test_a_byte_offset_misaligns_the_data(faulty):
    assert outcome(result("op faulty::needs_whole_elements f32:4:byteoffset8", *faulty)) == "pass"
    assert outcome(result("op faulty::needs_whole_elements f32:4:byteoffset2", *faulty)) == "crash"
