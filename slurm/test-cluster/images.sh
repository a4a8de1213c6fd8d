# shellcheck shell=bash
# Images for the test cluster. They need no registry.

CACHE=$ROOT/.cache

# It changes with the definition and with the list of packages.
image_digest() {
    env --chdir="$ROOT" .venv/bin/python -c 'from hpc.node import definition; print(definition.packages())' |
        cat - "$ROOT"/containers/*.def | sha256sum | cut -c 1-12
}

# The real image, on a Debian root made here and with the torch that pip gives.
build_image() {
    local image base=$CACHE/debian certificates=/etc/ssl/certs/ca-certificates.crt
    image=$CACHE/simclr-$(image_digest).sif
    if [[ ! -e $image ]]; then
        install_tools
        rm -rf "$base" "$CACHE"/simclr-*.sif
        mkdir -p "$CACHE"
        mmdebstrap --quiet --variant=apt --include=ca-certificates bookworm "$base"
        # "unshare -r" builds without root's capabilities, as one user who can't make devices.
        find "$base/dev" -mindepth 1 -delete
        chown -R -h 0:0 "$base"
        unshare -r "$ROOT/.venv/bin/python" -m hpc image "$image" --base "$base" --torch-index pip \
            -- --bind "$certificates:$certificates:ro" --mksquashfs-args '-comp lz4'
        rm -rf "$base"
    fi >&2
    echo "$image"
}

# An image with almost nothing in it, as thin-NAME.sif for Apptainer and as thin-NAME.tar for
# Podman. It needs the binds in the site profile thin-NAME.yaml.
build_thin_image() {
    local top=$CACHE/thin-$NAME python=$ROOT/.venv/bin/python packages link
    install_tools
    packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    rm -rf "$top" "$top".{sif,tar}
    mkdir -p "$top"/{dev,etc,proc,sys,tmp,var/tmp,.singularity.d/env}
    chmod 1777 "$top"/{tmp,var/tmp}
    touch "$top"/etc/{group,hosts,passwd,resolv.conf}
    for link in bin lib lib64 sbin; do ln -s "usr/$link" "$top/$link"; done
    "$python" -m venv --without-pip "$top/opt/venv"
    echo "$packages" >"$top/opt/venv/lib/${packages##*/lib/}/borrowed.pth"
    install -D /dev/stdin "$top/opt/venv/lib/${packages##*/lib/}/thin_image-1.dist-info/METADATA" \
        <<<$'Name: thin-image\nVersion: 1'
    # shellcheck disable=SC2016
    echo 'export PATH=/opt/venv/bin:$PATH' >"$top/.singularity.d/env/90-environment.sh"
    unshare -r apptainer --quiet build "$top.sif" "$top" >&2
    tar --create --directory "$top" . |
        "$0" login env --chdir=/ podman import --quiet --change ENV=PATH=/opt/venv/bin:/usr/bin - thin >&2
    "$0" login env --chdir=/ podman save --quiet thin | cat >"$top.tar"
    printf 'container:\n  binds:\n' >"$top.yaml"
    printf '    - %s\n' /usr /etc/alternatives "$(python_prefix)" "$packages" | awk '!seen[$0]++' >>"$top.yaml"
    echo "$top.sif"
}
