# Verify a copy's commits, and merge them, in scratch repositories. apply_git.py runs this in a read-only sandbox.
# Of the copy, only the objects are used. Of the user's repository, only the objects and the user's name are.
#
# $IN holds the inputs. $START is where the run began, $END where it ended, and $OURS is the user's HEAD.
# Each file in `out` is printed as a line with its name and size, and then its bytes.
set -eu
# Asked in the workspace, since an includeIf may give the user another identity there.
name=$(git config user.name) && [ -n "$name" ] || name=$DEFAULT_NAME
email=$(git config user.email) || email=$DEFAULT_EMAIL
export GIT_AUTHOR_NAME="${GIT_AUTHOR_NAME:-$name}" GIT_AUTHOR_EMAIL="${GIT_AUTHOR_EMAIL:-$email}"
export GIT_COMMITTER_NAME="${GIT_COMMITTER_NAME:-$name}" GIT_COMMITTER_EMAIL="${GIT_COMMITTER_EMAIL:-$email}"
cd "$TMPDIR"
mkdir out
ln -s "$OUR_OBJECTS" ours
ln -s "$COPY_OBJECTS" theirs
TAB=$(printf '\t')

scratch() {
    git init -q --bare --template= ${FORMAT:+--object-format=$FORMAT} "$1"
    mkdir -p "$1/objects/info"
    printf '%s\n' $2 > "$1/objects/info/alternates"
    [ ! -f "$IN/shallow" ] || cp "$IN/shallow" "$1"
}
write_tree() { git write-tree --missing-ok; } # A partial clone lacks the blobs that are not checked out.
precedes() { [ -z "$1" ] || { [ -n "$2" ] && git merge-base --is-ancestor "$1" "$2"; }; }

# Print the index lines that resolve $path, whose modes and blobs are $m1 $b1 (base), $m2 $b2 (ours) and $m3 $b3.
resolve() {
    [ -n "$path" ] || return 0
    mode=$m3 blob=$b3
    if [ "$m1$b1" = "$m3$b3" ]; then
        mode=$m2 blob=$b2
    elif [ "$m1$b1" = "$m2$b2" ]; then
        :
    elif [ "${m1%???}${m2%???}${m3%???}" = 100100100 ] && git cat-file blob "$b1" > 1 &&
        git cat-file blob "$b2" > 2 && git cat-file blob "$b3" > 3 && git merge-file -q 2 1 3 2> /dev/null; then
        blob=$(git hash-object -w --no-filters 2)
        [ "$m1" != "$m3" ] || mode=$m2
    elif [ -z "$b2" ] || ! grep -qxF "$b2" "$IN/seen"; then
        printf '%s\n' "$path" >> "out/$1"
    fi
    printf '0 %s\t%s\n' "$EMPTY" "$path"
    [ -z "$blob" ] || printf '%s %s 0\t%s\n' "$mode" "$blob" "$path"
}

# merge BASE OURS THEIRS FILE: print the merged tree, and list the conflicts in out/FILE.
merge() (
    export GIT_INDEX_FILE="$TMPDIR/merging"
    rm -f merging
    git read-tree -i -m --aggressive "${1:-$EMPTY}" "$2" "$3"
    git ls-files -u > unmerged
    path=
    {
        while IFS=$TAB read -r entry name; do
            if [ "$name" != "$path" ]; then
                resolve "$4"
                path=$name m1= m2= m3= b1= b2= b3=
            fi
            id=${entry#* }
            case $entry in
                *1) m1=${entry%% *} b1=${id% *} ;;
                *2) m2=${entry%% *} b2=${id% *} ;;
                *3) m3=${entry%% *} b3=${id% *} ;;
            esac
        done < unmerged
        resolve "$4"
    } > resolved
    git update-index --index-info < resolved
    write_tree
)

rebase() {
    commits=$(git rev-list --reverse --first-parent "$START..$END")
    for commit in $commits; do
        tree=$(merge "$(git rev-parse -q --verify "$commit^")" "$new" "$commit" conflicts)
        [ "$tree" != "$(git rev-parse "$new^{tree}")" ] || continue
        git log -1 --pretty=format:%B "$commit" > message
        new=$(GIT_AUTHOR_NAME=$(git log -1 --format=%an "$commit") GIT_AUTHOR_EMAIL=$(git log -1 --format=%ae "$commit") \
            GIT_AUTHOR_DATE=$(git log -1 --format=%aI "$commit") git commit-tree -p "$new" "$tree" < message)
    done
}

merge_commits() {
    new=$OURS
    if [ -z "$END" ] || [ "$END" = "$START" ]; then
        how=none
    elif ! precedes "$START" "$END"; then
        if [ -z "$SAME_BRANCH" ]; then how=elsewhere
        elif [ "$OURS" = "$START" ] || [ "$OURS" = "$END" ]; then how=rewritten new=$END
        else how=diverged
        fi
    elif precedes "$END" "$OURS"; then
        how=none
    elif [ -z "$OURS" ] || { precedes "$START" "$OURS" && precedes "$OURS" "$END"; }; then
        how=fast-forward new=$END
    elif precedes "$START" "$OURS"; then
        how=merge
        tree=$(merge "$(git merge-base "$OURS" "$END" || :)" "$OURS" "$END" conflicts)
        new=$(git commit-tree -p "$OURS" -p "$END" "$tree" < "$IN/message")
    else
        how=rebase
        rebase
    fi
    [ "$new" != "$OURS" ] || return 0
    # What the user has staged is merged onto the new commit.
    export GIT_INDEX_FILE="$TMPDIR/out/index"
    [ ! -f "$IN/index" ] || cp "$IN/index" out
    for shared in "$IN"/sharedindex.*; do [ ! -f "$shared" ] || cp "$shared" verified; done
    staged=$(write_tree)
    tree=$(merge "$OURS" "$staged" "$new" staged)
    git read-tree -i -m "$staged" "$tree"
    echo "$tree" >> wanted
}

commit_files() {
    how=branch new=$END
    export GIT_INDEX_FILE="$TMPDIR/committing"
    git read-tree "${END:-$EMPTY}"
    mkdir -p verified/info
    cp "$IN/exclude" verified/info
    (
        cd "$IN/tree"
        export GIT_WORK_TREE=.
        git ls-files -z --others --ignored --exclude-standard > "$TMPDIR/out/ignored"
        git update-index --add --remove --replace -z --stdin < "$IN/paths"
        git update-index --force-remove -z --stdin < "$TMPDIR/out/ignored"
    )
    tree=$(write_tree)
    if [ -z "$END" ] || [ "$tree" != "$(git rev-parse "$END^{tree}")" ]; then
        new=$(git commit-tree ${END:+-p $END} "$tree" < "$IN/message")
    fi
}

# 1. Take what the user's repository lacks from the copy, and verify each object.
scratch untrusted '../../ours ../../theirs'
scratch verified ../../ours
export GIT_DIR="$TMPDIR/verified"
EMPTY=$(git hash-object -w -t tree /dev/null)
git cat-file --batch-check='^%(objectname)' < "$IN/known" | grep '^^' > known || :
cat "$IN/wanted" > wanted
if [ -s wanted ]; then
    cat wanted known | git --git-dir=untrusted pack-objects -q --revs --stdout > incoming
    git index-pack --stdin --strict < incoming > /dev/null
    cat wanted known | git rev-list --objects --quiet --stdin
fi
for commit in $END $(cat "$IN/branches"); do
    [ "$(git cat-file -t "$commit")" = commit ] || { echo "a branch names $commit, which is no commit" >&2; exit 1; }
done

# 2. Merge, or commit the files for a branch.
if [ -f "$IN/paths" ]; then commit_files; else merge_commits; fi
echo "$how $new" > out/result
for commit in $(cat "$IN/branches"); do
    if precedes "$commit" "$END"; then echo "$commit" >> out/contained; fi
done

# 3. Pack what is new.
[ -z "$new" ] || echo "$new" >> wanted
cat wanted known | git pack-objects -q --revs --local --non-empty out/pack > /dev/null
cd out
for file in *; do
    echo "$file $(wc -c < "$file")"
    cat "$file"
done
