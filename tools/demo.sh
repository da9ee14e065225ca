#!/usr/bin/env bash
# Trains a small model, kills it, resumes it, and damages a byte.
#
#   tools/demo.sh [TEXT]    by default the text is the project's own
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if (($#)) && [[ ! -f $1 ]]; then
  echo "tools/demo.sh: there is no file $1" >&2
  exit 2
fi
"$root/tools/build.sh"

work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT
if (($#)); then
  text=$(realpath -- "$1")
else
  text=$work/text.txt
  cat "$root"/README.md "$root"/docs/*.md "$root"/specs/*.md >"$text"
fi
cd "$work"
ckpt=$root/build/ckpt
flags=(--train "$text" --layers 2 --channels 64 --batch 8 --lr 3e-3 --steps 600 --save-every 100 --keep 2
  --sample-every 600 --sample-tokens 200)

say() { printf '\n== %s\n' "$*"; }
# In a terminal the progress bar shows. In a pipe, one line in a hundred is enough.
train() { if [[ -t 1 ]]; then "$ckpt" train "$@"; else "$ckpt" train "$@" | sed -E '/^step [0-9]+00\//b; /^step [0-9]+\//d'; fi; }

say "A run that nobody disturbs"
train --out calm "${flags[@]}"

say "The same run, killed with SIGKILL"
mkfifo lines
"$ckpt" train --out killed "${flags[@]}" >lines &
trainer=$!
while IFS= read -r line; do
  if [[ $line == "step 250/"* ]]; then
    kill -KILL "$trainer"
    break
  fi
done <lines
wait "$trainer" 2>/dev/null || true
ls killed

say "Started again"
train --out killed

say "Both runs end in the same bytes"
last=$("$ckpt" latest killed)
cmp "$("$ckpt" latest calm)" "$last"
sha256sum {calm,killed}/step_00000600.ckpt

say "One byte is damaged, and validate names the tensor"
offset=$(($(stat -c %s "$last") * 5 / 6))
byte=$(od -An -tu1 -j "$offset" -N1 "$last")
printf '%b' "\\0$(printf %o $((byte ^ 1)))" | dd of="$last" bs=1 seek="$offset" conv=notrunc status=none
if "$ckpt" validate killed; then
  echo "The damage went unnoticed." >&2
  exit 1
fi
