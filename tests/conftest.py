import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of a random model that transformers saved."""
    from support.models import save_tiny

    root = tmp_path_factory.mktemp("models")

    def folder(name="llama"):
        if not (root / name).exists():
            save_tiny(name, root / name)
        return root / name

    return folder
