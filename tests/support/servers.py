"""Our server on a real socket, in this process so that a test can reach into its engine."""

import json
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from minivllm import EngineConfig
from minivllm.config.server_options import ServerOptions
from minivllm.server.main import Server
from support.commands import eventually

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None, headers=None):
    """The status, headers and body. A dict is sent as JSON."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        response = _DIRECT.open(urllib.request.Request(url, data, headers or {}), timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


class Running:
    def __init__(self, server, key):
        self.server, self.url, self.engine = server, server.url, server.service.engine
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    def complete(self, prompt="Hello", extra_body=None, **options):
        extra = {"ignore_eos": True} | (extra_body or {})
        options = {"temperature": 0} | options
        return self.client.completions.create(
            model="tiny", prompt=prompt, extra_body=extra, **options
        )

    def chat(self, content="Hello", **options):
        messages = [{"role": "user", "content": content}]
        options = {"temperature": 0, "max_tokens": 8} | options
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def post(self, path, body):
        status, _, content = fetch(self.url + path, body)
        return status, json.loads(content)

    def send(self, body, length=None):
        """A request on a socket of its own, whose answer nobody reads yet."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", int(self.url.rpartition(":")[2])))
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
        head += f"Content-Length: {length or len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(fetch(self.url + "/metrics")[2].decode())
        samples = [
            one for family in families for one in family.samples if one.name == f"minivllm:{name}"
        ]
        assert samples
        return sum(one.value for one in samples if labels.items() <= one.labels.items())

    @contextmanager
    def paced(self, before_step=lambda: time.sleep(0.01)):
        runner = self.engine.executor.runner
        execute = runner.execute
        runner.execute = lambda plan: (before_step(), execute(plan))[1]
        try:
            yield
        finally:
            del runner.execute

    def assert_all_free(self):
        service = self.server.service
        eventually(lambda: self.engine.core.idle and service.free_slots == service.num_slots)
        eventually(lambda: not self.engine.core.scheduler.kv.pool.ref_counts)
        self.engine.core.scheduler.kv.pool.audit()


@contextmanager
def serving(folder, engine=None, **options):
    settings = {"device": "cpu", "threads": 1, "num_kv_blocks": 256} | (engine or {})
    server = Server(
        EngineConfig(model=str(folder), **settings),
        ServerOptions(port=0, **{"served_model_name": "tiny"} | options),
    )
    thread = threading.Thread(target=server.run_until_stopped, daemon=True)
    thread.start()
    assert server.ready.wait(60)
    running = Running(server, options.get("api_key"))
    try:
        yield running
    finally:
        running.client.close()
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive()
