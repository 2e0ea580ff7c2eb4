"""Databases and brokers of our own, on free loopback ports, from the installed programs."""

import glob
import itertools
import os
import pwd
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import kombu
import psycopg
import pymysql
import redis

from .processes import Process
from .waiting import answers, free_port, wait_for


class NotInstalled(Exception):
    pass


def program(name, package, *places):
    found = [path for place in places for path in sorted(glob.glob(f"{place}/{name}"))]
    if path := (found[-1] if found else shutil.which(name)):
        return path
    raise NotInstalled(f"{name} is not installed (Debian: apt-get install {package})")


class Server:
    """Its data lasts from `start` to `close`, through any number of crashes."""

    process = None
    unprivileged = False
    #: Whether a commit waits for the disk. Either way it outlives `crash`, which is a SIGKILL.
    syncs = True

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="reliable-"))
        self.names = (f"d{number}" for number in itertools.count())
        self.options = {"cwd": self.folder}
        if self.unprivileged and os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.options |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        try:
            self.install()
            self.start()
        except BaseException:
            self.close()
            raise

    def install(self):
        pass

    def run(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, **self.options)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        def ready():
            if not (self.process and self.process.alive):
                self.process = Process(self.command(), self.folder / "log", **self.options)
            with suppress(Exception):
                return answers(self.port) and self.ping() is not False
            return False

        try:
            wait_for(ready, 90, f"{type(self).__name__} to start", interval=0.1)
        except AssertionError as error:
            error.add_note(self.process.output[-2000:])
            raise

    def crash(self):
        self.process.kill()

    @contextmanager
    def down(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """It accepts connections and never answers."""
        self.process.freeze()
        try:
            yield
        finally:
            self.process.resume()

    def close(self):
        if self.process:
            self.process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


class PostgreSQL(Server):
    unprivileged = True

    def binary(self, name):
        return program(name, "postgresql", "/usr/lib/postgresql/*/bin")

    def install(self):
        self.run(self.binary("initdb"), "-D", "data", "-U", "postgres", "-E", "UTF8", "-N")

    def command(self):
        address = ["-p", self.port, "-h", "127.0.0.1", "-k", ""]
        limits = ["-N", "200", "-c", f"fsync={self.syncs}"]
        return [self.binary("postgres"), "-D", "data", *address, *limits]

    def connect(self, name="postgres"):
        return psycopg.connect(
            f"postgresql://postgres@127.0.0.1:{self.port}/{name}", autocommit=True
        )

    def ping(self):
        self.connect().close()

    def new_database(self):
        name = next(self.names)
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return _django("postgresql", name, self.port, "postgres")


class PgBouncer(Server):
    unprivileged = True

    def __init__(self, behind):
        self.behind = behind
        super().__init__()

    def install(self):
        (self.folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.behind.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr=127.0.0.1\nlisten_port={self.port}\nunix_socket_dir=\n"
            "auth_type=any\npool_mode=transaction\ndefault_pool_size=4\nserver_round_robin=1\n"
        )

    def command(self):
        return [program("pgbouncer", "pgbouncer", "/usr/sbin"), "ini"]

    def ping(self):
        pass


class MariaDB(Server):
    unprivileged = True

    def install(self):
        script = program("mariadb-install-db", "mariadb-server")
        method = "--auth-root-authentication-method=normal"
        self.run(script, *self.places(), method, "--skip-test-db")

    def places(self):
        # As it starts, it deletes the temporary tables of any other server with the same tmpdir.
        return ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]

    def command(self):
        return [
            program("mariadbd", "mariadb-server", "/usr/sbin"),
            *(*self.places(), f"--socket={self.folder}/socket"),
            # Its default character set is latin1, which the ledger must cope with.
            *(f"--port={self.port}", "--bind-address=127.0.0.1"),
            f"--innodb-flush-log-at-trx-commit={1 if self.syncs else 2}",
        ]

    def connect(self):
        return pymysql.connect(host="127.0.0.1", port=self.port, user="root", autocommit=True)

    def ping(self):
        self.connect().close()

    def new_database(self):
        name = next(self.names)
        with self.connect() as connection:
            connection.cursor().execute(f"CREATE DATABASE {name}")
        return _django("mysql", name, self.port, "root")


def _django(engine, name, port, user):
    address = {"HOST": "127.0.0.1", "PORT": port, "USER": user}
    return {"ENGINE": f"django.db.backends.{engine}", "NAME": name, **address}


class SQLite(Server):
    def start(self):
        pass

    def new_database(self):
        self.path = self.folder / f"{next(self.names)}.sqlite3"
        with closing(sqlite3.connect(self.path)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(self.path)}

    @contextmanager
    def down(self):
        """Another writer holds the lock, which is SQLite's outage."""
        with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    frozen = down


class Redis(Server):
    def command(self):
        address = ["--port", self.port, "--bind", "127.0.0.1"]
        return [program("redis-server", "redis-server"), *address, "--save", ""]

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def client(self):
        return redis.Redis(port=self.port)

    def ping(self):
        with self.client() as client:
            client.ping()

    def depth(self, queue):
        with self.client() as client:
            return sum(client.llen(queue + step) for step in ("", *(f"\x06\x16{p}" for p in "369")))

    def flush(self, *queues):
        with self.client() as client:
            client.flushall()

    @contextmanager
    def full(self):
        with self.client() as client:
            client.config_set("maxmemory", client.info("memory")["used_memory"] * 9 // 10)
            try:
                yield
            finally:
                client.config_set("maxmemory", 0)


class RedisWithTLS(Redis):
    """Also listens on a Unix socket, and with a self-signed certificate on a second port."""

    def install(self):
        self.tls_port = free_port()
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", "key"]
        self.run(
            program("openssl", "openssl"), "req", "-x509", *key, "-subj", "/CN=t", "-out", "crt"
        )

    def command(self):
        tls = ["--tls-port", self.tls_port, "--tls-cert-file", "crt", "--tls-key-file", "key"]
        socket = ["--unixsocket", self.folder / "socket"]
        return [*super().command(), *tls, "--tls-auth-clients", "no", *socket]


class Sentinel(Redis):
    """Watches one Redis, under the name "main"."""

    def __init__(self, master):
        self.master = master
        super().__init__()

    def install(self):
        (self.folder / "conf").write_text(f"sentinel monitor main 127.0.0.1 {self.master.port} 1\n")

    def command(self):
        address = ["--port", self.port, "--bind", "127.0.0.1"]
        return [program("redis-server", "redis-server"), "conf", "--sentinel", *address]

    @property
    def url(self):
        return f"sentinel://127.0.0.1:{self.port}"


class RabbitMQ(Server):
    def install(self):
        program("rabbitmq-server", "rabbitmq-server", "/usr/lib/rabbitmq/bin")
        (self.folder / "plugins").write_text("[].")
        mapper = free_port()
        self.options["env"] = os.environ | {
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(mapper),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "none"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none "
            "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        # Erlang would start its port mapper as a daemon, which would outlive us.
        epmd = [program("epmd", "erlang-base"), "-port", mapper, "-address", "127.0.0.1"]
        self.mapper = Process(epmd, self.folder / "epmd.log")
        wait_for(lambda: answers(mapper))

    def command(self):
        return [program("rabbitmq-server", "rabbitmq-server", "/usr/lib/rabbitmq/bin")]

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def ping(self):
        with kombu.Connection(self.url) as connection:
            connection.connect()

    def depth(self, queue):
        with kombu.Connection(self.url) as connection, suppress(*connection.channel_errors):
            return connection.default_channel.queue_declare(queue, passive=True).message_count
        return 0

    def flush(self, *queues):
        for queue in queues:
            with kombu.Connection(self.url) as connection, suppress(*connection.channel_errors):
                connection.default_channel.queue_purge(queue)

    @contextmanager
    def full(self):
        """A memory alarm."""
        control = program("rabbitmqctl", "rabbitmq-server", "/usr/lib/rabbitmq/bin")
        self.run(control, "set_vm_memory_high_watermark", "0")
        try:
            yield
        finally:
            self.run(control, "set_vm_memory_high_watermark", "0.4")

    def close(self):
        super().close()
        if hasattr(self, "mapper"):
            self.mapper.kill()


KINDS = {
    "postgresql": PostgreSQL,
    "mariadb": MariaDB,
    "sqlite": SQLite,
    "redis": Redis,
    "results": Redis,
    "rabbitmq": RabbitMQ,
}
