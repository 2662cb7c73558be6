#!/usr/bin/env bash
# The whole GPU check. Usage: benchmarks/check_gpu.sh [FOLDER for the records] [--help]
exec "${PYTHON:-$(command -v python || echo python3)}" "$(dirname "$0")/check_gpu.py" "$@"
