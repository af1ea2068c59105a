import os


def judge(completions, key=os.environ.get("JUDGE_KEY", ""), endpoint=""):  # noqa: B008
    return [len(completion[0]["content"]) / 10 for completion in completions]
