name: minivllm gate
description: Fails if the checkout is slower than a base commit, or takes more memory, and says why.

inputs:
  base:
    description: The commit to compare with. By default a pull request's base, or what a push replaced.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
  args:
    description: Workload and engine flags, for both gates.
    default: --input-len 64 --output-len 16 --num-prompts 4
  ab-args:
    description: More flags for `bench ab` alone, such as --max-seconds or --metric.
    default: ""
  max-regression:
    description: The slowdown that fails.
    default: 5%
  max-growth:
    description: The growth in allocated memory that fails.
    default: 1%
  max-peak-growth:
    description: The growth in peak memory that fails.
    default: 1%
  python:
    description: An interpreter that has minivllm. By default ./dev installs one.
    default: ""

outputs:
  outcome:
    description: The worse of the two, of passed, undecided, refused and failed.
    value: ${{ steps.gate.outputs.outcome }}
  ab-outcome:
    description: The outcome of `bench ab`.
    value: ${{ steps.gate.outputs.ab-outcome }}
  memdiff-outcome:
    description: The outcome of `memdiff`.
    value: ${{ steps.gate.outputs.memdiff-outcome }}
  results:
    description: A folder with ab.json, memdiff.json, summary.md, junit.xml and benchmark.json.
    value: ${{ steps.gate.outputs.results }}

runs:
  using: composite
  steps:
    - id: gate
      shell: bash
      # An input may hold a branch's name, which anyone can choose. So none is pasted into the shell.
      env:
        INPUT_BASE: ${{ inputs.base }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_AB_ARGS: ${{ inputs.ab-args }}
        INPUT_MAX_REGRESSION: ${{ inputs.max-regression }}
        INPUT_MAX_GROWTH: ${{ inputs.max-growth }}
        INPUT_MAX_PEAK_GROWTH: ${{ inputs.max-peak-growth }}
        INPUT_PYTHON: ${{ inputs.python }}
      run: |
        [ -n "$INPUT_PYTHON" ] || ./dev minivllm --version
        "${INPUT_PYTHON:-.venv/bin/python}" "$GITHUB_ACTION_PATH/gate.py"
