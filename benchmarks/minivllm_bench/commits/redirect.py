"""Copied into a commit's environment, where a .pth file calls it as Python starts."""

import site
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location


class CheckoutFinder:
    """Finds the commit's packages ahead of PYTHONPATH, the current directory and any install."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._folders:
            return None
        return spec_from_file_location(name, f"{self._folders[name]}/__init__.py")


def install(folders: dict[str, str], shared_sites: list[str]) -> None:
    for folder in shared_sites:
        site.addsitedir(folder)
    # An editable install's finder would supply any module that this commit lacks.
    others = [
        finder
        for finder in sys.meta_path
        if not getattr(sys.modules.get(finder.__module__), "MAPPING", {}).keys() & folders.keys()
    ]
    sys.meta_path[:] = [CheckoutFinder(folders), *others]
