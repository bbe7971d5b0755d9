"""A real kube-apiserver with its etcd, on loopback. It admits and stores objects, and nothing runs them."""

import json
import secrets
import subprocess

import trustme

from tests.support.programs import need
from tests.support.servers import free_port, wait_for


class ApiServer:
    def __init__(self, processes, folder):
        self._kubectl, self._folder = need("kubectl"), folder
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        store = processes.start(
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            program=[need("etcd")],
        )
        port = free_port()
        self._write_credentials(port)
        server = processes.start(
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # The usual one refuses to advertise loopback.
            f"--secure-port={port}",
            f"--tls-cert-file={folder}/certificate.pem",
            f"--tls-private-key-file={folder}/key.pem",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={folder}/key.pem",
            f"--service-account-signing-key-file={folder}/key.pem",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount",  # No controller is here to make a namespace's default one.
            program=[need("kube-apiserver")],
        )

        def is_ready():
            for process in (store, server):
                assert process.popen.poll() is None, process.output
            return self.kubectl("get", "--raw=/readyz").returncode == 0

        wait_for(is_ready, "kube-apiserver")

    def kubectl(self, *arguments, objects=()):
        own = [f"--kubeconfig={self._folder}/kubeconfig", f"--cache-dir={self._folder}/cache"]
        stream = "".join(
            map(json.dumps, objects)
        )  # kubectl would check a List's fields itself, and not ask the server.
        return subprocess.run([self._kubectl, *own, *arguments], input=stream, capture_output=True, text=True, env={})

    def complaints(self, objects, keep=False):
        """Its errors and warnings about the objects, unknown fields among them. Empty if it accepts them all."""
        options = ["--validate=strict", "--warnings-as-errors", f"--dry-run={'none' if keep else 'server'}"]
        done = self.kubectl("create", "--filename=-", *options, objects=objects)
        assert done.stderr or len(done.stdout.splitlines()) == len(objects) > 0
        return done.stderr

    def declare(self, api_version, kind):
        """Let it store a kind that a controller would define. It checks the metadata of those, and not the spec."""
        group, version = api_version.split("/")
        plural = f"{kind.lower()}s"
        anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": anything}],
            },
        }
        assert self.complaints([definition], keep=True) == ""
        wait_for(lambda: self.kubectl("get", f"{plural}.{group}").returncode == 0, kind)

    def _write_credentials(self, port):
        authority, token, folder = trustme.CA(), secrets.token_hex(), self._folder
        issued = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / "authority.pem")
        issued.cert_chain_pems[0].write_to_path(folder / "certificate.pem")
        issued.private_key_pem.write_to_path(folder / "key.pem")
        (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "authority.pem"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
