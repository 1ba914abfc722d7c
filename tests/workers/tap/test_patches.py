import pytest
import torch

from orchestrator.workers.tap.patches import TARGETS, Patches, current

SAVE = {"torch.save": lambda save: lambda *args: "ours"}


@pytest.mark.parametrize("target", TARGETS)
def test_torch_has_what_we_patch_and_gets_it_back_after_an_error(target):
    original, given = current(target), []
    assert callable(original)
    patches = Patches({target: lambda found: given.append(found) or (lambda: "ours")})
    with pytest.raises(ZeroDivisionError), patches:
        answer = current(target)()
        raise ZeroDivisionError
    assert (answer, given) == ("ours", [original])
    assert current(target) is original


def test_what_is_not_in_the_table_cannot_be_patched():
    save = torch.save
    with pytest.raises(KeyError, match=r"torch\.load"):
        Patches(SAVE | {"torch.load": lambda load: load}).apply()
    assert torch.save is save


def test_lifted_patches_return_after_the_outermost_lift_unless_removed():
    save = torch.save
    with Patches(SAVE) as patches:
        with patches.lifted():
            with patches.lifted():
                pass
            assert torch.save is save
        assert torch.save() == "ours"
        with patches.lifted():
            patches.remove()
        assert torch.save is save


def test_a_patch_laid_over_ours_stays_and_reaches_torch(monkeypatch):
    monkeypatch.setattr(torch, "save", lambda: "torch's")
    with Patches(SAVE):
        below = torch.save
        torch.save = lambda: f"theirs, then {below()}"
        assert torch.save() == "theirs, then ours"
    assert torch.save() == "theirs, then torch's"
