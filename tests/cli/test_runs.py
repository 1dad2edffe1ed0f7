import json
import signal
import subprocess

from tests.cli.shell import COMMAND, wait_for_output


def test_a_pipe_gets_the_answer_alone_and_the_rest_goes_to_standard_error(runbus):
    done = runbus("run", "tool", "Weather?")
    assert (done.code, done.out) == (0, "It rains.\n")
    assert '[tool] weather {"city":"Oslo"}' in done.err
    assert "\x1b" not in done.err


def test_json_output_is_a_recording_that_check_accepts(runbus, tmp_path):
    done = runbus("run", "echo", "\x9b31m\u202eé", "--json")
    assert done.lines[2]["delta"] == "You said: \x9b31m\u202eé"
    assert not {"\x9b", "\u202e"} & set(done.out)
    (tmp_path / "run.jsonl").write_text(done.out)
    assert runbus("check", "run.jsonl").out == "Valid: 5 events.\n"


def test_an_agents_text_cannot_drive_the_terminal(runbus):
    attack = "\x1b]0;title\x07\x1b[2J\rover"
    outputs = [runbus("run", "echo", attack, "--thread", "escapes"), runbus("history", "escapes"), runbus("history")]
    outputs.append(runbus("run", "script", "", "--props", json.dumps({"fail": attack}), "--thread", "escapes"))
    runbus("history", "escapes")  # a read settles the run, result and all
    outputs.append(runbus("errors"))
    for done in outputs:
        assert "\\u001b[2J" in done.out + done.err
        assert not {"\x1b", "\x07", "\r"} & set(done.out + done.err)


def test_failures_exit_with_1_and_name_their_code(runbus):
    failed = runbus("run", "script", "", "--props", '{"fail": "No stock."}', "--json")
    assert (failed.code, failed.lines[-1]["type"], failed.err) == (1, "RUN_ERROR", "AGENT_ERROR: No stock.\n")
    refused = runbus("run", "nobody", "Hi", "--json")
    assert (refused.code, refused.json["error"]["code"]) == (1, "AGENT_NOT_FOUND")
    for command in ("status", "watch", "cancel"):
        assert runbus(command, "no", "such").err.startswith("NOT_FOUND: ")


def test_a_thread_is_continued_and_shown(runbus):
    runbus("run", "inspect", "one", "--thread", "talk")
    assert runbus("run", "inspect", "two", "--thread", "talk", "--json").lines[-1]["result"]["saw"] == [
        "one",
        "ok",
        "two",
    ]
    assert runbus("history", "talk").out.split() == [
        "user:",
        "one",
        "assistant:",
        "ok",
        "user:",
        "two",
        "assistant:",
        "ok",
    ]


def test_a_detached_run_is_cancelled_and_watched_by_its_ids(runbus):
    ids = runbus("run", "hold", "Hi", "--detach").out.split()
    assert runbus("status", *ids, "--json").json["status"] in ("queued", "running")
    assert runbus("cancel", *ids).out == "Cancelled.\n"
    watched = runbus("watch", *ids, "--json")
    assert (watched.code, watched.lines[-1]["code"]) == (1, "CANCELLED")
    assert runbus("watch", *ids, "--json", "--after", 0).lines == watched.lines[1:]
    assert runbus("status", *ids).out.startswith("cancelled\n")
    assert "already" in runbus("cancel", *ids).out


def test_ctrl_c_cancels_the_run(runbus, backend):
    process = runbus.spawn("run", "hold", "Hi", "--thread", "ctrl-c", "--run-id", "r")
    wait_for_output(process, "half")
    process.signal(signal.SIGINT)
    assert process.process.wait(60) == 130
    assert backend.status("ctrl-c", "r").status == "cancelled"
    assert "Traceback" not in process.output()


def test_a_terminal_is_asked_and_shown_the_exact_arguments(runbus):
    terminal = runbus.in_terminal("run", "form", "Hi")
    terminal.expect('"refund"')
    terminal.expect('{"to":"\\u001b[2Kme","memo":"' + "m" * 300 + '"}')
    for prompt, line in [("Approve?", "y"), ("size:", "big"), ("size:", "2"), ("note:", "")]:
        terminal.answer(prompt, line)
    terminal.expect("less than the minimum")
    for prompt, line in [("Approve?", ""), ("size:", "42"), ("note:", "7")]:
        terminal.answer(prompt, line)
    terminal.expect('[{"approved":false},{"size":42,"note":"7"}]')
    assert terminal.process.wait(60) == 0


def test_ctrl_c_at_a_question_leaves_it_open(runbus, backend):
    terminal = runbus.in_terminal("run", "approve", "refund", "--thread", "left-open")
    terminal.expect("Approve?")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.process.wait(60) == 130
    assert len(backend.thread("left-open").interrupts) == 1


def test_a_script_is_never_asked_and_answers_with_a_flag(runbus):
    asked = runbus("run", "approve", "refund", "--thread", "order 1", "--owner", "ana")
    assert asked.code == 3
    assert "runbus run approve --thread 'order 1' --owner ana" in asked.err
    answered = runbus("run", "approve", "--thread", "order 1", "--owner", "ana", "--answer", '{"approved": true}')
    assert (answered.code, answered.json) == (0, [["Refund?", {"approved": True}]])


def test_a_minted_token_is_accepted_over_http(runbus, cli_stack):
    token = runbus("token", "ana", "--claim", "role=staff", "--claim", "level=3", "--jwt-secret", runbus.SECRET).out
    http = "--url", cli_stack.url, "--token", token.strip()
    result = runbus("run", "inspect", "Hi", "--json", *http).lines[-1]["result"]
    assert (result["owner"], result["claims"]["role"], result["claims"]["level"]) == ("ana", "staff", 3)
    assert "staff" in runbus("agents", *http).out
    assert runbus("agents", "--url", cli_stack.url).err.startswith("AUTH_REQUIRED")


def test_a_closed_pipe_ends_the_command_even_if_the_run_is_quiet(runbus):
    with subprocess.Popen([*COMMAND, "run", "hold", "Hi", "--json"], stdout=subprocess.PIPE) as process:
        process.stdout.close()
        try:
            assert process.wait(30) == 141
        finally:
            process.kill()
