#!/usr/bin/env bash
# Make .venv with this checkout and one of its extras (demo or dev) installed. Quick when that is done already.
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:?usage: scripts/setup.sh demo|dev}
torch=torch==2.13.0

# An editable install is not compiled, and where Python may not cache, every process of a job would pay for that.
trap '[[ ! -x .venv/bin/python ]] || .venv/bin/python -m compileall -q supervisor' EXIT

stamp=.venv/installed-$extra
wanted="$torch $(cat pyproject.toml supervisor/rankwatch_probe.pth | cksum)"
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit

echo "Installing into .venv ..." >&2
[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
log=.venv/install.log
if ! { .venv/bin/pip install "$torch" && .venv/bin/pip install "$torch" -e ".[$extra]"; } >"$log" 2>&1; then
    tail -n 20 "$log" >&2
    exit 1
fi
echo "$wanted" >"$stamp"
