#!/usr/bin/env bash
# Outside the checkout, a plain install from a wheel and one from a git URL must run the demo.
set -euo pipefail
uv=$1
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$uv" build --quiet --wheel --out-dir "$scratch" "$checkout"
for origin in "$scratch"/*.whl "git+file://$checkout"; do
  rm -rf "$scratch/env" "$scratch/vstore-demo"
  (cd "$checkout" && "$uv" venv --quiet "$scratch/env")
  "$uv" pip install --quiet --python "$scratch/env" -c "$checkout/constraints/main.txt" "$origin"
  (cd "$scratch" && env/bin/vstore demo | grep "Committed snapshot")
done
