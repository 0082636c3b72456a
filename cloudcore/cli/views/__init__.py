"""The logic and output of the longer commands: `check`, `why`, `wait`, `status -w` and `resume --dry-run`.

Only `cloudcore.cli` imports it. It may import `checks`, `summaries` and the layers below.
"""
