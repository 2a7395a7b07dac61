# The programs that tests run against, installed under $scratch. Tests skip where one is missing.

from_conda_forge() {
    micromamba create --quiet --yes --no-pyc --override-channels --channel conda-forge --prefix "$@" >&2
}

# conda-forge's Python is built with profile-guided optimisation, and needs a fifth less CPU time than one from pyenv.
install_python() {
    command -v micromamba >/dev/null || return 0
    from_conda_forge "$scratch/python" python=3.11
    export CI_PYTHON=$scratch/python/bin/python UV_PROJECT_ENVIRONMENT=$scratch/venv
}

install_servers() {
    if ! command -v chromium >/dev/null && command -v apt-get >/dev/null && [[ $EUID == 0 ]]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
    fi
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is not installed, so the Postgres, Redis and llama.cpp tests will skip." >&2
        return
    fi
    from_conda_forge "$scratch/servers" postgresql pgvector redis-server llama.cpp
    # llama-cpp-python is tied to an older llama.cpp than the server, so it has an environment of its own.
    from_conda_forge "$scratch/binding" llama-cpp-python \
        "python=$(uv run python -c 'import sys; print("%d.%d" % sys.version_info[:2])')"
    uv run python -m tests.gateway.models
}

start_servers() {
    [[ -d $scratch/servers ]] || return 0
    mkdir "$scratch/bin" "$scratch/data"
    ln -s "$scratch"/servers/bin/{llama-server,redis-server} "$scratch/bin"
    export PATH=$scratch/bin:$PATH

    if [[ $EUID == 0 ]]; then chmod 755 "$scratch" && chown nobody "$scratch/data"; fi
    local port
    port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    run_postgres initdb --username stepwise --auth trust --encoding UTF8 --no-locale --no-sync >/dev/null
    run_postgres pg_ctl start --silent --log "$scratch/data/log" \
        --options "-h 127.0.0.1 -p $port -c unix_socket_directories= -c fsync=off -c max_connections=300"
    export TEST_POSTGRES_URL=postgresql+psycopg://stepwise@127.0.0.1:$port/postgres
}

stop_postgres() {
    if [[ -f $scratch/data/postmaster.pid ]]; then run_postgres pg_ctl stop --mode immediate --silent; fi
}

# Postgres refuses to run as root.
run_postgres() {
    local owner=()
    if [[ $EUID == 0 ]]; then owner=(runuser -u nobody --); fi
    (cd "$scratch" && "${owner[@]}" "$scratch/servers/bin/$1" --pgdata "$scratch/data" "${@:2}")
}
