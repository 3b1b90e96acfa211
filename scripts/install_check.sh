#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and then from a git URL, and trains with each.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

git clone --quiet "$root" source
python3 -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheel ./source
awk '/^```/ { if (inside) exit; inside = /python/; next } inside' source/docs/own-model.md >my_model.py
rm -rf source
for origin in wheel/*.whl "git+file://$root"; do
    venv/bin/pip install --quiet --constraint "$root/constraints.txt" "$origin"
    venv/bin/titan train --config debug_model --nproc 2 --training.steps 5
    rm -rf own
    own=(--model.name my_model:build --checkpoint.enable --job.dump_folder own)
    venv/bin/titan train "${own[@]}" --nproc 2 --training.steps 3
    venv/bin/titan train "${own[@]}" --nproc 1 --training.steps 5 2>&1 | grep "resuming from"
    venv/bin/titan bench cpu_quick --out sweep --dry-run >/dev/null
    venv/bin/titan slurm | bash -n
    (venv/bin/titan qualify --out qualified --marks h100 --job.device cpu || true) 2>&1 | grep "holds thresholds for H100"
    venv/bin/titan qualify --out qualified --only layout || [ $? = 3 ]  # it judges no rate
    grep -q "has the gradients and losses of one plain process" qualified/report.html
    venv/bin/pip uninstall --quiet --yes titan-bench
done
echo "both installations train"
