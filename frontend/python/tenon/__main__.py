"""The `tenon` command, with the packs that Python packages bring."""

import os
import signal
import sys
from typing import NoReturn

from tenon import _pack_folders, prefix


def main() -> NoReturn:
    """Becomes the native program, so that signals reach it, and the replicas that it starts inherit the packs."""
    folders = [os.environ.get("TENON_PLUGIN_PATH", ""), *_pack_folders]
    os.environ["TENON_PLUGIN_PATH"] = os.pathsep.join(filter(None, folders))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which exec would pass on
    program = str(prefix / "bin" / "tenon")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
