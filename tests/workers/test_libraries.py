import json

import torch

from orchestrator.workers.runtime.libraries import is_a_librarys


def test_a_library_is_known_wherever_it_is_installed_and_her_code_beside_it_is_not(tmp_path):
    for package in ("kernels", "kernels/ops", "models"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "Kernels-1.0.dist-info").mkdir()
    (tmp_path / "models.egg-info").mkdir()  # as an editable install leaves it
    assert all(map(is_a_librarys, (torch.__file__, json.__file__, f"{tmp_path}/kernels/ops/__init__.py")))
    assert not any(map(is_a_librarys, (f"{tmp_path}/models/__init__.py", f"{tmp_path}/train.py", "<string>")))
