#!/usr/bin/env bash
# Installs Shoal in ~/shoal on a node of a `ray up` cluster, with any further packages that are named.
# It needs Python 3.11 or later with venv, make, rsync and a C++20 compiler.
set -euo pipefail

# Built in a copy, because Ray hashes the folder that it mounts and sends all of it to each worker.
rsync --archive --delete --exclude=/.venv --exclude=/build ~/shoal-source/ ~/shoal/
make --directory ~/shoal setup
if (($#)); then
  ~/shoal/.venv/bin/pip install --quiet --constraint ~/shoal/constraints.txt "$@"
fi

# Only the head's keys are used. They are made once, so clients keep working after the next `ray up`.
if [[ ! -e ~/.shoal-keys ]]; then
  new_key() { ~/shoal/.venv/bin/python -c 'import secrets; print(secrets.token_urlsafe(24))'; }
  (umask 077 && printf 'export SHOAL_API_KEY=%s\nexport SHOAL_ADMIN_KEY=%s\n' "$(new_key)" "$(new_key)" >~/.shoal-keys)
fi

line='export PATH=~/shoal/.venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=; . ~/.shoal-keys'
grep --quiet --no-messages --fixed-strings --line-regexp "$line" ~/.bashrc || echo "$line" >>~/.bashrc
