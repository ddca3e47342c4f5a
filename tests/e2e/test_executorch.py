"""`align --allocator executorch`, on ExecuTorch's own wheel and on a loader that has its old bug."""

import subprocess
from pathlib import Path

import pytest
from support import BUILD, ROOT, again, from_environment, outcome, outcomes, report, result, usage_error


@pytest.fixture(scope="module")
def venv():
    return Path(from_environment("MEMPROBE_TEST_EXECUTORCH", "a venv with ExecuTorch's wheel"))


@pytest.fixture(scope="module")
def planted(venv, tmp_path_factory):
    """Makes an install whose FileDataLoader is that of tests/fixtures/old_loader.cpp, and the rest the real one."""
    (package,) = venv.glob("lib/*/site-packages/executorch")

    def install(*flags):
        root = tmp_path_factory.mktemp("executorch")
        (root / "lib").mkdir()
        (root / "include").symlink_to(package / "include")
        (root / "lib/real.so").write_bytes(
            (package / "lib/libexecutorch.so").read_bytes().replace(b"libexecutorch.so\0", b"real.so".ljust(17, b"\0"))
        )
        command = ["c++", "-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS", *flags]
        command += [f"-I{root}/include", f"-I{root}/include/executorch/runtime/core/portable_type/c10"]
        command += [ROOT / "tests/fixtures/old_loader.cpp", "-o", root / "lib/libexecutorch.so"]
        subprocess.run([*command, "-Wl,--no-as-needed,-rpath,$ORIGIN", root / "lib/real.so"], check=True)
        return root

    return {"old": install(), "mended": install("-DMENDED")}


@pytest.mark.parametrize("malloc", ["", "--malloc jemalloc", "--malloc tcmalloc", "--malloc mimalloc"])
def test_the_real_loaders_pass_under_every_malloc(venv, malloc):
    parsed = report(f"align --allocator executorch --size 2,4,5000 --alignment 16,256 {malloc} --executorch", venv)
    assert (outcomes(parsed), len(parsed["results"])) == ({"pass"}, 12)
    assert {one["params"]["loader"] for one in parsed["results"]} == {"FileDataLoader", "MmapDataLoader"}
    assert all(one["metrics"]["samples"] == 1000 and malloc[9:] in one.get("malloc", "") for one in parsed["results"])


def test_segments_of_a_file_and_the_default_install(venv, tmp_path):
    (tmp_path / "model.pte").write_bytes(bytes(range(256)) * 40)
    line = "align --allocator executorch --file model.pte --offset 4100 --size 300 --alignment 16"
    read, mapped = report(line, cwd=tmp_path, env={"PATH": f"{venv}/bin:/usr/bin:/bin"})["results"]
    assert (outcome(read), outcome(mapped), mapped["metrics"]["min_alignment_bytes"]) == ("pass", "misaligned", 4)


def test_a_mapping_is_not_held_to_more_than_a_page(venv):
    parsed = report("align --allocator executorch --alignment 1MiB --executorch", venv / "bin/python")
    assert [outcome(one) for one in parsed["results"]] == ["pass", "skip"]


@pytest.mark.parametrize(
    "malloc", ["jemalloc", "tcmalloc", "mimalloc", BUILD / "libexec/memprobe/libmemprobe-malloc-8.so"]
)
def test_the_old_bug_is_caught_and_its_mended_twin_passes(planted, malloc):
    line = f"align --allocator executorch --loader file --size 2 --alignment 16 --malloc {malloc} --executorch"
    old, mended = (result(line, planted[name]) for name in ("old", "mended"))
    assert (outcome(old), old["metrics"]["overrun_bytes"] > 0, outcome(mended)) == ("out-of-bounds-write", True, "pass")
    assert outcome(again(old)) == "out-of-bounds-write"


def test_the_old_bug_does_no_harm_under_glibc(planted):
    assert outcomes(report("align --allocator executorch --size 1..8 --executorch", planted["old"])) == {"pass"}


def test_a_missing_or_broken_install_is_an_error(venv, tmp_path):
    line = "align --allocator executorch --loader file --executorch"
    assert "holds no ExecuTorch" in result(line, tmp_path)["reason"]
    (tmp_path / "include").symlink_to(*venv.glob("lib/*/site-packages/executorch/include"))
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libexecutorch.so").write_text("damaged")
    assert result(line, tmp_path)["status"] == "error"
    assert "need --allocator executorch" in usage_error("align --executorch", venv)
