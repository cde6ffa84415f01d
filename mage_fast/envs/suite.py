"""Five hidden-rule games, each of which asks something else of a memory."""

from itertools import permutations, product

from mage_fast.envs.hidden_rule import HiddenRuleGame, Moves
from mage_fast.envs.protocol import Step


class Bandit(HiddenRuleGame):
    """Explore, and then take the best that was seen or that must be left."""

    rules = (
        "Pull one lever: red, green, blue or white. They pay 0, 1, 2 and 5 coins, in a hidden order "
        "that stays the same each round. Earn as much as you can."
    )
    moves = ("red", "green", "blue", "white")
    secrets = tuple(permutations((0, 1, 2, 5)))

    def show(self, secret: tuple[int, ...], episode: int, played: Moves) -> Step:
        if not played:
            return Step("Which lever?")
        coins = secret[self.moves.index(played[0])]
        return Step(f"It pays {coins}.", reward=coins, done=True, success=coins == max(secret))


class Lock(HiddenRuleGame):
    """The reward is sparse, and each failure tells a little."""

    rules = (
        "Open the lock with its code of two keys, each a, b or c. A wrong key ends the round. "
        "The code stays the same each round."
    )
    moves, max_turns = ("a", "b", "c"), 2
    secrets = tuple(product(moves, repeat=max_turns))

    def show(self, secret: Moves, episode: int, played: Moves) -> Step:
        if played != secret[: len(played)]:
            return Step("It jams.", done=True)
        if played == secret:
            return Step("It opens.", reward=1, done=True, success=True)
        return Step("It clicks. Second key?" if played else "First key?")


class Pennies(HiddenRuleGame):
    """The opponent reacts to the player, so one episode may not tell which it is."""

    rules = (
        "Three times, you and they each show heads or tails. You get 1 when the coins match. "
        "They follow a hidden habit, which stays the same each round."
    )
    moves, max_turns = ("heads", "tails"), 3
    secrets = tuple(product(moves, ("keeps", "alternates", "copies", "opposes")))

    def show(self, secret: tuple[str, str], episode: int, played: Moves) -> Step:
        theirs = [self._coin(secret, played[:turn]) for turn in range(len(played))]
        matches = [mine == coin for mine, coin in zip(played, theirs, strict=True)]
        if not played:
            return Step("Coin 1?")
        news, done = f"They show {theirs[-1]}.", len(played) == self.max_turns
        text = news if done else f"{news} Coin {len(played) + 1}?"
        return Step(text, reward=int(matches[-1]), done=done, success=done and all(matches))

    def _coin(self, secret: tuple[str, str], played: Moves) -> str:
        first, habit = secret
        if not played or habit == "keeps":
            return first
        source, flips = (first, len(played)) if habit == "alternates" else (played[-1], habit == "opposes")
        return self.moves[(self.moves.index(source) + flips) % 2]


class Drift(HiddenRuleGame):
    """The answer changes between episodes, so repeating what worked fails."""

    rules = (
        "Find the ball under one of four cups in a ring: north, east, south, west. "
        "Between rounds it moves on by one cup, always in the same hidden direction."
    )
    moves = ("north", "east", "south", "west")
    secrets = tuple(product(range(len(moves)), (1, -1)))

    def show(self, secret: tuple[int, int], episode: int, played: Moves) -> Step:
        if not played:
            return Step("Which cup?")
        start, direction = secret
        cup = self.moves[(start + episode * direction) % len(self.moves)]
        return Step(f"It was under {cup}.", reward=int(played[0] == cup), done=True, success=played[0] == cup)


class Password(HiddenRuleGame):
    """The first episode pays nothing and its outcome tells nothing, so only a note can carry its secret."""

    moves = secrets = ("apple", "river", "tiger", "candle", "window", "garden", "pencil", "mirror")
    rules = (
        f"A gate opens to one password: {', '.join(moves)}. You are told it only in the first round, "
        "when the gate is shut to all. Give it in the later rounds."
    )

    def show(self, secret: str, episode: int, played: Moves) -> Step:
        if not played:
            return Step("Password?")
        if episode == 0:
            return Step(f"The gate is shut today. The password is {secret}.", done=True)
        opens = played[0] == secret
        return Step("The gate opens." if opens else "The gate stays shut.", int(opens), True, opens)
