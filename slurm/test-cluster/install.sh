# shellcheck shell=bash
# Installing what the test cluster runs, and adding its ordinary user.

# Several clusters may start at once, so they take turns here.
install_tools() {
    mkdir -p "$TOOLS"
    (
        flock 9
        install_what_is_missing 9>&-
    ) 9>"$TOOLS/lock"
}

install_what_is_missing() {
    local program conda
    for program in munged ip nft ps mmdebstrap patchelf mariadbd my_print_defaults podman runc newuidmap strace; do
        have "$program" && continue
        have apt-get || fail "$program is missing, and there is no apt-get to install it with."
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
            munge iproute2 nftables procps mmdebstrap patchelf podman runc uidmap strace \
            mariadb-server-core mariadb-client-core
    done >&2
    [[ -e $TOOLS/slurm-$SLURM/programs ]] || unpack_slurm >&2
    if [[ ! -e $TOOLS/apptainer/bin/apptainer ]]; then
        conda=$(type -P micromamba mamba conda | head -n 1 || true)
        [[ $conda ]] || fail "there is no micromamba or conda to install Apptainer with."
        "$conda" create --quiet --yes --prefix "$TOOLS/apptainer" \
            --override-channels --channel conda-forge apptainer >&2
    fi
    id "$LOGIN" >/dev/null 2>&1 || add_user
}

# Each version comes from the Debian release that has it, with that release's own libraries.
unpack_slurm() {
    local top=$TOOLS/slurm-$SLURM suite mirror libraries program
    case $SLURM in
        24.11) suite=trixie ;;
        22.05) suite=bookworm ;;
        *) fail "TEST_CLUSTER_SLURM is $SLURM, but must be 24.11 or 22.05." ;;
    esac
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    rm -rf "$top"
    mmdebstrap --quiet --variant=extract \
        --include=slurmd,slurmctld,slurm-client,slurmdbd,slurm-wlm-mysql-plugin,libgcc-s1 \
        "$suite" "$top" ${mirror:+"$mirror"}
    libraries=$(printf '%s:' "$top"/{usr/,}lib/*-linux-gnu{,/slurm-wlm})
    mkdir "$top/links"
    for program in "$top"/usr/sbin/slurm* "$top"/usr/bin/s{acct,acctmgr,alloc,batch,cancel,control,diag,info,queue,run}; do
        patchelf --set-interpreter "$(find "$top" -type f -name 'ld-linux*')" "$program"
        patchelf --force-rpath --set-rpath "${libraries%:}" "$program"
        ln -s "$program" "$top/links/$(basename "$program" -wlm)"
    done
    mv "$top/links" "$top/programs"
}

# The user has no password, so only root can log in as them.
add_user() {
    useradd --create-home --shell /bin/bash "$LOGIN"
    local home
    home=$(getent passwd "$LOGIN" | cut -d : -f 6)
    mkdir -p "$home/.config/containers"
    # As on a real site, each host keeps Podman's images on its own disk. crun refuses a machine
    # that has both versions of cgroups.
    printf '[storage]\ndriver = "vfs"\ngraphroot = "/run/user/%s/images"\n' "$(id -u "$LOGIN")" \
        >"$home/.config/containers/storage.conf"
    printf '[engine]\nruntime = "runc"\n' >"$home/.config/containers/containers.conf"
    chown -R "$LOGIN:" "$home"
}
