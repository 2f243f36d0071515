# Each probe prints what one thing means, in a form that does not depend on how it was made.

is() { # is VALUE PROBE PATH
    local found
    found=$("${@:2}") && [ "$found" = "$1" ] || { echo "$3: $2 gives: ${found:0:2000}"; return 1; }
}

hashes_to() { # hashes_to SHA256 PROBE PATH
    local found
    found=$("${@:2}") && [ "$(printf %s "$found" | sha256sum)" = "$1  -" ] || { echo "$3: $2 differs"; return 1; }
}

kind() {
    if [ -d "$1" ]; then echo folder; elif [ -s "$1" ]; then echo "file that is not empty"
    elif [ -e "$1" ]; then echo "file that is empty"; elif [ -L "$1" ]; then echo link; else echo nothing; fi
}

link() { [ -L "$1" ] && readlink -m "$1"; }
mode() { stat -c %a "$1"; }
owner() { stat -c %U:%G "$1"; }
executable() { [ -f "$1" ] && [ -x "$1" ] && echo yes; }
matches() { compgen -G "$1" | wc -l; }
text() { [ -f "$1" ] && cat "$1"; }
lines() { [ -s "$1" ] && grep -c '' "$1"; }
bytes() { [ -f "$1" ] && sha256sum <"$1" | cut -c -64; }

json() {
    python3 -I -c 'import json, sys; print(json.dumps(json.load(open(sys.argv[1], "rb")), sort_keys=True))' "$1"
}

compression() {
    case $(od -An -tx1 -N2 "$1") in
        " 1f 8b") echo gzip ;; " 42 5a") echo bzip2 ;; " fd 37") echo xz ;; " 28 b5") echo zstd ;; *) return 1 ;;
    esac
}

unpacked() { "$(compression "$1")" -dc <"$1"; }

shown() { # shown NAME FILE
    echo "$1:"
    if [ ! -s "$2" ] || grep -Iq '' "$2"; then printf '%s\n' "$(<"$2")" | sed 's/^/    /'
    else echo "    SHA-256 $(bytes "$2")"; fi
}

opened() ( # opened ARCHIVE FUNCTION
    folder=$(mktemp -d) && trap 'rm -rf "$folder"' EXIT && cd "$folder" || exit
    if [ "$(od -An -tx1 -N4 "$1")" = " 50 4b 03 04" ]; then unzip -qq "$1" 2>/dev/null || python3 -I -m zipfile -e "$1" .
    else tar -xf "$1"; fi >/dev/null || exit
    names=$(find . -mindepth 1 \( ! -type d -o -empty \) | cut -c 3- | LC_ALL=C sort)
    [ -n "$names" ] && while IFS= read -r name; do "$2" "$name"; done <<<"$names"
)

member() {
    if [ -L "./$1" ]; then echo "$1 -> $(readlink "./$1")"; elif [ -d "./$1" ]; then echo "$1/"
    else shown "$1" "./$1"; fi
}

archive() { opened "$1" member; }
archive_names() { opened "$1" echo; }

sql() {
    if command -v sqlite3 >/dev/null; then sqlite3 -init /dev/null -batch -list -noheader "$1" "$2"
    else python3 -I -c 'import sqlite3, sys
for row in sqlite3.connect(sys.argv[1]).execute(sys.argv[2]): print(*row, sep="|")' "$1" "$2"; fi
}

tables() { # tables FILE [count]
    local objects type name columns values
    [ -s "$1" ] && objects=$(sql "$1" "SELECT type || ' ' || name FROM sqlite_master
        WHERE name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY 1") || return
    while read -r type name; do
        [[ $type == table || $type == view ]] || { echo "$type $name"; continue; }
        columns="FROM pragma_table_info('${name//\'/\'\'}')"
        echo "$type $name ($(sql "$1" "SELECT group_concat(name, ', ') $columns")):"
        values=$(sql "$1" "SELECT group_concat('quote(\"' || name || '\")', ' || '', '' || ') $columns")
        [ -z "$2" ] || values="count(*) || ' rows'"
        sql "$1" "SELECT '    ' || $values FROM \"$name\" ORDER BY 1" || return
    done <<<"$objects"
}

table_sizes() { tables "$1" count; }

in_git() { [ -e "$1/.git" ] || [ -f "$1/HEAD" ] && git -c 'safe.directory=*' -c core.quotePath=off -C "$@"; }
git_branch() { in_git "$1" symbolic-ref --short HEAD; }
git_refs() { in_git "$1" for-each-ref --format='%(refname)' refs/heads refs/tags refs/remotes refs/stash; }

git_status() {
    local changes
    changes=$(in_git "$1" --no-optional-locks status --porcelain) && echo "${changes:-(clean)}"
}

git_settings() { in_git "$1" config --local --list | grep -Ev '^(core|user)\.' | LC_ALL=C sort | grep .; }

git_history() {
    local refs ref
    refs=$(git_refs "$1") && for ref in $refs; do
        echo "$ref:"
        [ "$ref" = refs/stash ] || in_git "$1" log --topo-order --reverse --format='    %s' "$ref" --
    done
}

git_files() (
    file=$(mktemp) && trap 'rm -f "$file"' EXIT && refs=$(git_refs "$1") || exit
    for ref in $refs; do
        in_git "$1" ls-tree -r "$ref" | while read -r _ type id name; do
            [ "$type" = blob ] && in_git "$1" cat-file blob "$id" >"$file" && shown "${ref#refs/*/}:$name" "$file"
        done
    done
    true
)
