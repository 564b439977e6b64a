"""nginx on loopback, with a certificate of a private authority. `make` names it in $NGINX."""

import grp
import os
import pwd
import shutil
import socket
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import trustme

from support.processes import free_port, wait_until

TOKEN = "vstore-test-token"
_CONFIG = """
user {user} {group}; daemon off; master_process off; pid pid; error_log errors;
events {{}}
http {{
  types {{ text/html html; }}
  default_type application/octet-stream;
  log_format short '$request_method $status $request_uri $http_authorization';
  access_log requests short;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
  uwsgi_temp_path temp; scgi_temp_path temp;
  ssl_certificate server.pem; ssl_certificate_key server.pem;
  server {{
    listen 127.0.0.1:{port} ssl;
    root {files}; autoindex on;
    location /unranged/ {{ alias {files}/; max_ranges 0; }}
    location /unlisted/ {{ alias {files}/; autoindex off; }}
    location /untagged/ {{ alias {files}/; etag off; }}
    location /private/ {{
      alias {files}/;
      if ($http_authorization != "Bearer {token}") {{ return 401; }}
    }}
  }}
  server {{
    listen 127.0.0.1:{proxy_port} ssl;
    client_max_body_size 0;
    location / {{ proxy_pass {upstream}; proxy_set_header Host $http_host; }}
  }}
}}
"""


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serve(folder, upstream="http://127.0.0.1:9"):
    """Serves the folder `files` at `url`, and `upstream` at `proxy`, both over TLS."""
    authority, port, proxy_port, files = trustme.CA(), free_port(), free_port(), folder / "files"
    files.mkdir(parents=True)
    authority.cert_pem.write_to_path(folder / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(folder / "server.pem")
    owner = {"user": pwd.getpwuid(os.getuid()).pw_name, "group": grp.getgrgid(os.getgid()).gr_name}
    places = {"port": port, "proxy_port": proxy_port, "files": files, "upstream": upstream}
    (folder / "nginx.conf").write_text(_CONFIG.format(token=TOKEN, **owner, **places))
    program = os.environ.get("NGINX") or shutil.which("nginx")
    command = [program, "-p", folder, "-c", "nginx.conf", "-e", "errors"]
    # nginx would take the variable NGINX for a list of sockets.
    with subprocess.Popen(command, env={}) as server:
        try:
            wait_until(lambda: server.poll() is not None or _answers(port))
            assert server.poll() is None, (folder / "errors").read_text()
            yield SimpleNamespace(
                url=f"https://127.0.0.1:{port}",
                proxy=f"https://127.0.0.1:{proxy_port}",
                files=files,
                authority=str(folder / "authority.pem"),
                log=folder / "requests",
            )
        finally:
            server.kill()
