#!/bin/sh
# Create .venv with the Python version in .python-version, or with $PYTHON if that is set.
# An existing .venv is kept unless its interpreter is missing, too old, or not the version of $PYTHON.
# This is a shell script because the default python3 may be a pyenv shim that cannot run.
set -eu
cd "$(dirname "$0")/.."
required_version=$(cat .python-version)

get_version() {
    "$1" -c 'import sys; print("%d.%d%s" % (*sys.version_info[:2], "t" * ("t" in sys.abiflags)))' 2>/dev/null
}

is_supported() {
    "$1" -c "import sys; sys.exit(sys.version_info < tuple(map(int, '$required_version'.split('.'))))" 2>/dev/null
}

# Every PATH entry is listed, since a pyenv shim can hide an interpreter that works.
list_candidates() {
    for name in "python$required_version" python3; do
        echo "$PATH" | tr : '\n' | sed "s|\$|/$name|"
    done
    printf '%s\n' "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$required_version"*/bin/python3
    uv python find --system "$required_version" 2>/dev/null || true
}

find_python() {
    list_candidates | while IFS= read -r candidate; do
        if [ -x "$candidate" ] && [ "$(get_version "$candidate")" = "$required_version" ]; then
            echo "$candidate"
            break
        fi
    done
}

if [ -n "${PYTHON:-}" ] && ! is_supported "$PYTHON"; then
    echo "PYTHON=$PYTHON does not run, or is older than Python $required_version." >&2
    exit 1
fi

if is_supported .venv/bin/python; then
    if [ -z "${PYTHON:-}" ] || [ "$(get_version "$PYTHON")" = "$(get_version .venv/bin/python)" ]; then
        exit 0
    fi
fi

python=${PYTHON:-$(find_python)}
if [ -z "$python" ]; then
    cat >&2 <<MESSAGE
Python $required_version was not found. Install it, for example with "uv python install $required_version" or
"pyenv install $required_version", or select an interpreter: make demo PYTHON=/path/to/python
A newer Python also works, but needs C and Rust compilers to build lz4 and orjson.
MESSAGE
    exit 1
fi

if [ -e .venv ]; then
    echo "Recreating .venv with Python $(get_version "$python"): its interpreter is missing or another version."
fi
"$python" -m venv --clear .venv
