"""From a call of `generate` to a `Run`: options, rows, an exact backend, a frozen plan, and the loop's parts."""
