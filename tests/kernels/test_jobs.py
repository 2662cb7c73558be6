"""jobs.py declares the fields of csrc/jobs.h, by name, type and place."""

import re
from pathlib import Path

import pytest

from minivllm_kernels.cpu import jobs

CSRC = Path(jobs.__file__).with_name("csrc")
HEADER = re.sub(r"/\*.*?\*/", "", (CSRC / "jobs.h").read_text(), flags=re.S)
STRUCTS = dict(re.findall(r"struct (\w+) {(.*?)};", HEADER, flags=re.S))
KERNELS = re.findall(r"\w+", re.search(r"enum kernel {(.*?)NUM_KERNELS", HEADER, flags=re.S)[1])
JOBS = dict(re.findall(r"\[(\w+)] = sizeof\(struct (\w+)\)", (CSRC / "dispatch.c").read_text()))


def flattened(struct, prefix=""):
    for type, names in re.findall(r"(?:const )?(?:struct )?(\w+) ([^;]+);", STRUCTS[struct]):
        for name in names.split(", "):
            if name.startswith("*"):
                yield prefix + name[1:], "P"
            elif type in STRUCTS:
                yield from flattened(type, f"{name}_" if type in ("strided", "norm") else "")
            else:
                yield prefix + name, {"int64_t": "q", "double": "d"}[type]


@pytest.mark.parametrize(("number", "name"), list(enumerate(KERNELS)))
def test_a_job_is_its_struct(number, name):
    kernel = getattr(jobs, name)
    assert kernel.number == number
    declared = zip(kernel.fields, kernel.job.format[1:], strict=True)
    assert list(declared) == list(flattened(JOBS[name]))
