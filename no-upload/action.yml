# Made from ../action.yml by `make generated`. Edit that one.
name: compile-gate
description: The CI gate for torch.compile. Measures your workloads, compares them with baselines, and comments.
branding:
  icon: shield
  color: orange

inputs:
  command:
    description: check, report (merge results that were downloaded) or refresh.
    default: check
  paths:
    description: Suite files or folders; for report, results files or folders. Separated as in a shell, never expanded by one.
    default: ""
  select:
    description: Patterns of case ids, as for -k, one on each line.
    default: ""
  device:
    description: auto, cpu, cuda, cuda:N, or all for every GPU of one model.
    default: auto
  runner:
    description: The key of this runner's baselines. By default it comes from the hardware.
    default: ""
  shard:
    description: I/N. A shard does not comment; a later job with the command report does.
    default: ""
  against:
    description: A git revision to measure beside the checkout, or "base" for the pull request's base.
    default: ""
  args:
    description: Further flags for the command.
    default: ""
  python:
    description: The Python that has your torch. By default the one on the PATH.
    default: ""
  working-directory:
    description: The project's folder.
    default: "."
  token:
    description: Fetches the base revision and posts the comment. The step that runs your code never gets it.
    default: ${{ github.token }}
  comment:
    description: always, on-change (only if there is something to act on, or a comment to update) or never.
    default: always
  name:
    description: Tells several gates on one pull request apart.
    default: ""
  changed:
    description: Whether to reuse this runner's earlier result for each case that no change can have touched.
    default: "false"
  fix:
    description: true, or a time limit such as 20min, to try repairs when the check fails. true means 10min.
    default: "false"

outputs:
  verdict:
    description: pass, warn, fail or error.
    value: ${{ steps.publish.outputs.verdict }}
  exit-code:
    description: The gate's exit code.
    value: ${{ steps.measure.outputs.exit-code }}
  cases:
    description: The number of cases.
    value: ${{ steps.publish.outputs.cases }}
  passed:
    description: How many passed without a warning.
    value: ${{ steps.publish.outputs.passed }}
  warned:
    description: How many passed with warnings.
    value: ${{ steps.publish.outputs.warned }}
  failed:
    description: How many failed.
    value: ${{ steps.publish.outputs.failed }}
  errors:
    description: How many could not be measured.
    value: ${{ steps.publish.outputs.errors }}
  skipped:
    description: How many were skipped.
    value: ${{ steps.publish.outputs.skipped }}
  results:
    description: The path of the results file.
    value: ${{ steps.publish.outputs.results }}
  markdown:
    description: The path of the comment.
    value: ${{ steps.publish.outputs.markdown }}
  html:
    description: The path of the HTML report.
    value: ${{ steps.publish.outputs.html }}
  junit:
    description: The path of the JUnit XML.
    value: ${{ steps.publish.outputs.junit }}
  artifact:
    description: The name under which the results are uploaded, and which the comment's commands download.
    value: ${{ steps.publish.outputs.artifact }}
  folder:
    description: The folder to upload under that name.
    value: ${{ steps.measure.outputs.folder }}

runs:
  using: composite
  steps:
    # With -I -S, Python loads nothing from the job's environment, so none of your code runs beside the token.
    - id: fetch
      if: inputs.command == 'check' || inputs.command == ''
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        INPUT_AGAINST: ${{ inputs.against }}
        INPUT_PYTHON: ${{ inputs.python }}
      run: exec "${INPUT_PYTHON:-$(command -v python || echo python3)}" -I -S "$GITHUB_ACTION_PATH/../action/run.py" fetch

    # With exec, the runner's signals reach the gate itself, which then stops its workers.
    - id: measure
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_SELECT: ${{ inputs.select }}
        INPUT_DEVICE: ${{ inputs.device }}
        INPUT_RUNNER: ${{ inputs.runner }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_AGAINST: ${{ inputs.against }}
        INPUT_CHANGED: ${{ inputs.changed }}
        INPUT_FIX: ${{ inputs.fix }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_COMMENT: ${{ inputs.comment }}
        FETCH_PROBLEM: ${{ steps.fetch.outputs.problem }}
      run: exec "${INPUT_PYTHON:-$(command -v python || echo python3)}" "$GITHUB_ACTION_PATH/../action/run.py" measure

    - id: publish
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_COMMENT: ${{ inputs.comment }}
        INPUT_NAME: ${{ inputs.name }}
        MATRIX_INDEX: ${{ strategy.job-index }}
        OTHER_INPUTS: >-
          ${{ inputs.paths }}|${{ inputs.select }}|${{ inputs.device }}|${{ inputs.runner }}|${{ inputs.against }}
          |${{ inputs.args }}|${{ inputs.python }}|${{ inputs.working-directory }}
        FETCH_PROBLEM: ${{ steps.fetch.outputs.problem }}
        RESULTS_FOLDER: ${{ steps.measure.outputs.folder }}
      run: exec "${INPUT_PYTHON:-$(command -v python || echo python3)}" "$GITHUB_ACTION_PATH/../action/run.py" publish

    - shell: bash
      env:
        EXIT_CODE: ${{ steps.measure.outputs.exit-code }}
      run: exit "${EXIT_CODE:-3}"
