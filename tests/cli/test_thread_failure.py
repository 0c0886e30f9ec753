"""A command exits when one of its background threads or tasks fails."""

import pytest
from services import find_free_port
from support.command_process import CommandProcess


@pytest.mark.parametrize("method", ["UpdateBroadcaster._poll_forever", "uvicorn.Server.main_loop"])
def test_monitor_exits_when_background_task_fails(tmp_path, redis_url, method):
    code = f"""
import uvicorn
from volstream.cli.app import main
from volstream.monitor.updates import UpdateBroadcaster
{method} = lambda _: 1 / 0
main()
"""
    arguments = "monitor", "--redis", redis_url, "--port", str(find_free_port())
    output = CommandProcess(tmp_path, "python", "-c", code, *arguments).wait_for_exit(code=1)
    assert "thread monitor failed" in output
    assert "ZeroDivisionError" in output
