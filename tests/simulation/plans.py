"""Random plans for `app.flow`: lists of an action and its argument."""

_STEPS = ["fetch", "pay", "post"]
_BRANCHES = [*_STEPS, *_STEPS, "sleep", "command", "command"]
_NESTED = [*_BRANCHES, "gather", "gather", "race"]
_ALL = [*_NESTED, "signal", "signal", "child", "child", "agent", "continue", "continue"]


def make_plan(rng, mark):
    def actions(kinds, least, most):
        return [[kind, argument(kind)] for kind in rng.choices(kinds, k=rng.randint(least, most))]

    def argument(kind):
        match kind:
            case "gather" | "race":
                return actions(_BRANCHES, 2, 3)
            case "child":
                return actions([*_NESTED, "continue"], 1, 2)
            case "sleep":
                return rng.choice([0.05, 0.3, 1.5])
            case "signal":
                return rng.choice([None, None, 0.5])
            case "agent" | "command":
                return mark()

    # The last step shows the outside all that the workflow saw.
    return [*actions(_ALL, 2, 4), ["fetch", None]]


def signals_of(plan):
    return sum(action == "signal" for action, _ in plan)
