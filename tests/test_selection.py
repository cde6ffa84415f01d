import pytest
import torch

from mage_fast import doctor
from mage_kernels import native, selection
from mage_kernels.selection import BackendUnavailableError, choose_backend


def test_auto_takes_the_native_kernels():
    choice = choose_backend("auto", torch.device("cpu"))
    assert (choice.backend, choice.fallback_reason) == ("native", None)


def test_without_the_extension_auto_says_why_and_native_fails(monkeypatch):
    def missing():
        raise ImportError("not built")

    monkeypatch.setattr(native, "module", missing)
    choice = choose_backend("auto", torch.device("cpu"))
    assert choice.backend == "reference"
    assert "not built" in choice.fallback_reason
    with pytest.raises(BackendUnavailableError, match="not built"):
        choose_backend("native", torch.device("cpu"))


@pytest.fixture
def spoil(monkeypatch):
    """Replaces one native kernel."""
    selection._why_wrong.cache_clear()
    yield lambda name, stand_in: monkeypatch.setattr(native.module(), name, stand_in)
    selection._why_wrong.cache_clear()


def test_a_wrong_gradient_is_caught_at_start_up(spoil):
    spoil("tree_attention_backward", lambda *arguments: None)
    choice = choose_backend("auto", torch.device("cpu"))
    assert choice.backend == "reference"
    assert "tree attention kernel failed its check" in choice.fallback_reason
    with pytest.raises(BackendUnavailableError, match="relative error"):
        choose_backend("native", torch.device("cpu"))


def test_the_doctor_passes_sound_kernels(capsys):
    doctor.main(["--device", "cpu"])
    printed = capsys.readouterr().out
    assert all(text in printed for text in (torch.__version__, "packed linear     ok", "auto takes native"))


def test_the_doctor_names_a_kernel_that_raises(spoil, capsys):
    spoil("head_rows", lambda *arguments: 1 / 0)
    with pytest.raises(SystemExit, match="1"):
        doctor.main(["--device", "cpu"])
    printed = capsys.readouterr().out
    assert "FAILED  ZeroDivisionError" in printed
    assert "auto takes reference" in printed


def test_triton_says_what_it_needs(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BackendUnavailableError, match="needs a CUDA device"):
        choose_backend("triton", torch.device("cpu"))
