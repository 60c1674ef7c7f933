"""Servers as a production site has them: TLS and a password on each, and Redis behind Sentinel. All on loopback."""

import os
import secrets
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote, urlencode

import trustme
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from remory.errors import UnavailableError
from remory.local import processes, programs
from remory.local.services import Services
from remory.local.state import HOST, StackState
from remory.settings import LocalSettings
from tests.support.stack import wait_until

MASTER_NAME = "Agents-Main"
REDIS_PASSWORD = "Kestrel@:/?#;%41+ &Osprey"
SENTINEL_PASSWORD = "Heron@:/?#;%41+ &Egret"
DIRECT_PASSWORD = "Plover;@+Curlew"
S3_KEY_ID, S3_SECRET = "remory-tests", "Petrel/+Fulmar"
KMS_KEY_ID = "remory-key"
BUCKET = "encrypted"

_REDIS_SERVERS = ("master", "replica", "sentinel", "direct", "misnamed")


class Servers:
    """`direct` is a Redis outside Sentinel's care, and `misnamed` one whose certificate is for another host."""

    def __init__(self, folder):
        self.folder, self._children = folder, {}
        self._state = StackState(s3_access_key_id=S3_KEY_ID, s3_secret_access_key=S3_SECRET)
        self._services = Services(LocalSettings(home=folder), self._state)
        self._state.ports = self.ports = _free_ports([*_REDIS_SERVERS, "s3", "triton", "triton_http", "triton_metrics"])
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        trustme.CA().cert_pem.write_to_path(folder / "stranger.crt")
        (folder / "certs").mkdir()
        for name, host in {"server": HOST, "client": "worker.invalid", "misnamed": "other.invalid"}.items():
            issued = authority.issue_cert(host)
            issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
            issued.private_key_pem.write_to_path(folder / f"{name}.key")
        (folder / "certs" / "public.crt").write_bytes((folder / "server.crt").read_bytes())
        (folder / "certs" / "private.key").write_bytes((folder / "server.key").read_bytes())
        (folder / "credentials").write_text(
            f"[default]\naws_access_key_id = {S3_KEY_ID}\naws_secret_access_key = {S3_SECRET}\n"
        )

    def address(self, name):
        return f"{HOST}:{self.ports[name]}"

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def redis_url(self, host, password, db=2, ca="ca"):
        query = urlencode({"ssl_ca_certs": self.folder / f"{ca}.crt"})
        return f"rediss://:{quote(password, safe='')}@{host}/{db}?{query}"

    def direct(self, name="direct", password=DIRECT_PASSWORD, **options):
        return {"redis_url": self.redis_url(self.address(name), password, **options)}

    def through_sentinel(self, name="sentinel", password=REDIS_PASSWORD, master=MASTER_NAME, **options):
        return {
            "redis_url": self.redis_url(master, password, **options),
            "redis_sentinels": self.address(name),
            "redis_sentinel_password": SENTINEL_PASSWORD,
        }

    @property
    def s3(self):
        return {
            "s3_bucket": BUCKET,
            "s3_endpoint_url": f"https://{self.address('s3')}",
            "s3_region": "us-east-1",
            "s3_encryption": "aws:kms",
            "s3_kms_key_id": KMS_KEY_ID,
        }

    @property
    def triton(self):
        return {
            "triton_url": self.address("triton"),
            "triton_tls": True,
            "triton_ca_file": self.folder / "ca.crt",
            "triton_cert_file": self.folder / "client.crt",
            "triton_key_file": self.folder / "client.key",
        }

    @property
    def aws_environment(self):
        """Leaves boto3's chain nothing to find but our credentials file."""
        return {
            "AWS_SHARED_CREDENTIALS_FILE": str(self.folder / "credentials"),
            "AWS_CONFIG_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "AWS_CA_BUNDLE": str(self.folder / "ca.crt"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start_storage(self):
        self._services.fetch_programs(print)
        command, environment = self._services.launch("s3")
        # Any 43 characters and the padding are 32 bytes in base64.
        self._spawn("s3", command, environment | {"MINIO_KMS_SECRET_KEY": f"{KMS_KEY_ID}:{secrets.token_hex(21)}A="})
        account = [f'requirepass "{REDIS_PASSWORD}"', f'masterauth "{REDIS_PASSWORD}"', "repl-diskless-sync-delay 0"]
        self._start_redis("master", account)
        self._start_redis("direct", [f'requirepass "{DIRECT_PASSWORD}"'])
        self._start_redis("misnamed", [f'requirepass "{DIRECT_PASSWORD}"'], certificate="misnamed")
        self.wait_for(self._admin("master", REDIS_PASSWORD).ping)
        self._start_redis("replica", [*account, f"replicaof {HOST} {self.ports['master']}"])
        # A sentinel that starts before the replica learns of it only ten seconds later.
        replica = self._admin("replica", REDIS_PASSWORD)
        self.wait_for(lambda: replica.info("replication")["master_link_status"] == "up")
        watching = [
            f'requirepass "{SENTINEL_PASSWORD}"',
            f"sentinel monitor {MASTER_NAME} {HOST} {self.ports['master']} 1",
            f'sentinel auth-pass {MASTER_NAME} "{REDIS_PASSWORD}"',
            f"sentinel down-after-milliseconds {MASTER_NAME} 2000",
            f"sentinel failover-timeout {MASTER_NAME} 5000",
        ]
        self._start_redis("sentinel", watching, "--sentinel")
        self.wait_for(lambda: self._admin("sentinel", SENTINEL_PASSWORD).sentinel_slaves(MASTER_NAME))

    def start_triton(self, model):
        command, environment = self._services.launch("triton")
        tls = {
            "use-ssl": "true",
            "use-ssl-mutual": "true",
            "server-cert": self.folder / "server.crt",
            "server-key": self.folder / "server.key",
            "root-cert": self.folder / "ca.crt",
        }
        options = ["--allow-metrics=false", *(f"--grpc-{name}={value}" for name, value in tls.items())]
        self._spawn("triton", [*command, *options], environment | _variables(model))

    def start_worker(self, settings):
        """With its banner and at the most talkative level, so that the log holds all that it ever could."""
        celery = [sys.executable, "-m", "celery", "--app", "worker.app", "worker", "--concurrency=1"]
        options = ["--loglevel=DEBUG", "--without-gossip", "--without-mingle", "--without-heartbeat"]
        self._spawn("worker", [*celery, *options], _variables(settings) | {"PYTHONUNBUFFERED": "1"})

    def master(self):
        """The name of the server that the sentinel gives to clients, which changes when a failover has ended."""
        port = self._admin("sentinel", SENTINEL_PASSWORD).sentinel_masters()[MASTER_NAME]["port"]
        return next(name for name, each in self.ports.items() if each == port)

    def kill(self, name):
        child = self._children.pop(name)
        child.kill()
        child.wait()

    @contextmanager
    def frozen(self, name):
        self._children[name].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._children[name].send_signal(signal.SIGCONT)

    def wait_for(self, condition):
        def holds():
            for name, child in self._children.items():
                assert child.poll() is None, f"{name} exited:\n{self.log(name)[-3000:]}"
            with suppress(RedisError, UnavailableError):
                return condition()

        return wait_until(holds)

    def stop(self):
        processes.stop([self._state.id], grace_s=0)
        for child in self._children.values():
            child.wait()
        self._services.remove_leftovers()

    def _admin(self, name, password):
        tls = {"ssl": True, "ssl_ca_certs": str(self.folder / "ca.crt")}
        return Redis(HOST, self.ports[name], password=password, socket_timeout=10, retry=Retry(NoBackoff(), 0), **tls)

    def _start_redis(self, name, lines, *options, certificate="server"):
        data = self.folder / name
        data.mkdir()
        network = [f"bind {HOST}", "port 0", f"tls-port {self.ports[name]}", "tls-replication yes"]
        tls = [
            f'tls-cert-file "{self.folder / certificate}.crt"',
            f'tls-key-file "{self.folder / certificate}.key"',
            f'tls-ca-cert-file "{self.folder}/ca.crt"',
            "tls-auth-clients no",
        ]
        (data / "redis.conf").write_text("\n".join([*network, *tls, f'dir "{data}"', "set-proc-title no", *lines, ""]))
        program = programs.path_of("redis-server", self._services.settings.cache)
        self._spawn(name, [program, data / "redis.conf", *options], {})

    def _spawn(self, name, command, environment):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MINIO_", "CELERY_"))}
        log = self.folder / f"{name}.log"
        self._children[name] = processes.spawn(self._state.id, command, inherited | environment, log)


@contextmanager
def silent_server():
    """The address of a socket that takes connections and never answers."""
    with socket.create_server((HOST, 0), backlog=128) as listener:
        yield f"{HOST}:{listener.getsockname()[1]}"


def _free_ports(names):
    with ExitStack() as held:
        return {name: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}


def _variables(settings):
    return {f"REMORY_{name.upper()}": str(value) for name, value in settings.items()}
