"""OpenSpiel's turn-based games for two, against an unnamed opponent. Games and states are pyspiel's."""

import functools
import random
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from mage_fast.base.errors import UsageError, needs_extra, one_line, unknown_name
from mage_fast.base.seeds import derive_seed
from mage_fast.envs.population import parse_population
from mage_fast.envs.protocol import MODEL, Split, Step

SIMULATIONS = {"random": 0, "mcts-10": 10, "mcts-100": 100, "mcts-1000": 1000}
STRONGEST = "mcts-1000"
# Games in which OpenSpiel can deal again what a player has not seen, whatever the true deal is.
SEARCHED_BLIND = ("kuhn_poker", "leduc_poker", "bargaining")
_EXPLORATION = 1.4  # UCT's c, for payoffs from -1 to 1
_SEARCH_MEGABYTES = 100
_MAX_TURNS = 100  # chess allows 17,695 moves, and a model that names none would use them all
_MAX_OPENINGS = 100
_BEST_SCALED_REWARD = 10.0  # as in the built-in games, which the penalties suit

# OpenSpiel has no text for a game's rules, and its states are written for programmers.
_RULES = {
    "connect_four": "Player 0 is x and player 1 is o. A move is your mark and a column, from 0 on the left. "
    "The piece falls to the lowest free cell. Four in a row, column or diagonal wins.",
    "leduc_poker": "Cards 0 and 1 are jacks, 2 and 3 queens, 4 and 5 kings. Each player antes 1 chip and "
    "gets a private card. A public card follows the first of two betting rounds. A raise is 2 chips in the "
    "first and 4 in the second, at most twice in each. Call also checks. A pair with the public card wins, "
    "or else the higher card. In the lists of bets, 0 is Fold, 1 is Call and 2 is Raise.",
}


class OpenSpiel:
    def __init__(self, game: str, opponents: str = "random,mcts-100", rules: str | None = None) -> None:
        self._game = _load_game(game)
        self.population = parse_population(opponents, tuple(SIMULATIONS))
        self.held_out = () if STRONGEST in self.population else (STRONGEST,)
        kind = self._game.get_type()
        self.rules = f"{kind.long_name}. {rules or _RULES.get(game, '')}".strip()
        self.max_turns = min(self._game.max_game_length(), _MAX_TURNS)
        self.reward_scale = _BEST_SCALED_REWARD / _stake(self._game)
        self.timeout_reward = self._game.min_utility()  # or stalling would beat losing
        self._hides = kind.information.name != "PERFECT_INFORMATION"
        peeks = self._hides and kind.short_name not in SEARCHED_BLIND
        self.caveat = "In this game MCTS, as opponent or expert, sees what is hidden." if peeks else ""

    def reset(self, seed: int, split: Split, opponent: str = "random", seat: int = 0) -> Step:
        """An opponent is held out, and no positions are."""
        self._seed, self._seat, self._simulations = (
            seed,
            seat,
            0 if opponent == MODEL else SIMULATIONS[opponent],
        )
        self._has_bot = opponent != MODEL
        self._ever_listed: dict[str, int] = {}  # OpenSpiel cannot always name a move that is not legal
        self._chance = random.Random(derive_seed(seed, "chance"))
        self._opponent_rng = random.Random(derive_seed(seed, "opponent"))
        for _ in range(_MAX_OPENINGS):  # the opponent may fold before the player has had a turn
            self._state, self._news = self._game.new_initial_state(), ["", ""]
            self._play_others()
            if not self._state.is_terminal():
                self._opening = self._state, self._chance.getstate(), self._news
                return self.restart()
        raise UsageError(f"openspiel:{self._game} ends before player {seat} has a turn, against {opponent}")

    def restart(self) -> Step:
        """The opening and the later luck stay. The opponent's later moves are drawn afresh."""
        state, chance, news = self._opening
        self._state, self._news = state.clone(), list(news)
        self._chance.setstate(chance)
        self._has_had_a_turn: set[int] = set()
        return self._next_turn()

    def step(self, action: str) -> Step:
        move = _find_move(action, self._moves())
        if move is None:
            refusal = self._await_move("That is not a legal move.", valid=False)
            return replace(refusal, well_formed=_find_move(action, self._ever_listed) is not None)
        self._apply(move)
        self._play_others()
        return self._ending(self._seat) if self._state.is_terminal() else self._next_turn()

    def last_step_for_opponent(self) -> Step:
        return self._ending(1 - self._seat)

    def expert_action(self) -> str:
        rng = random.Random(derive_seed(self._seed, "expert", self._view(self._seat)))
        chosen = choose_move(self._state, SIMULATIONS[STRONGEST], rng)
        return next(name for name, move in self._moves().items() if move == chosen)

    def _play_others(self) -> None:
        """Plays chance, and the opponent if that is a bot."""
        state = self._state
        while not state.is_terminal():
            if state.is_chance_node():
                outcomes, chances = zip(*state.chance_outcomes(), strict=True)
                self._apply(self._chance.choices(outcomes, chances)[0])
            elif self._has_bot and state.current_player() != self._seat:
                self._apply(choose_move(state, self._simulations, self._opponent_rng))
            else:
                break

    def _apply(self, move: int) -> None:
        state = self._state
        if not self._hides:  # where a move may be secret, a player's view alone tells of it
            told = f"{'Chance:' if state.is_chance_node() else 'They play'} {_name(state, move)}."
            for seat in {0, 1} - {state.current_player()}:
                self._news[seat] = f"{self._news[seat]} {told}".strip()
        state.apply_action(move)

    def _report(self, seat: int) -> str:
        """What has happened since that seat's last turn, and what it sees now."""
        news, self._news[seat] = self._news[seat], ""
        return f"{news}\n{self._view(seat)}".strip("\n")

    def _next_turn(self) -> Step:
        seat = self._state.current_player()
        task = "" if seat in self._has_had_a_turn else f"You are player {seat}."
        self._has_had_a_turn.add(seat)
        return self._await_move(self._report(seat), task=task)

    def _ending(self, seat: int) -> Step:
        returns = self._state.returns()
        return Step(
            self._report(seat), reward=returns[seat], done=True, success=returns[seat] > returns[1 - seat]
        )

    def _view(self, seat: int) -> str:
        """With nothing hidden, an information state is only a list of move numbers: the board is better."""
        kind = self._game.get_type()
        if kind.provides_information_state_string and (self._hides or not kind.provides_observation_string):
            return self._state.information_state_string(seat).strip("\n")
        return self._state.observation_string(seat).strip("\n")

    def _moves(self) -> dict[str, int]:
        names = {move: _name(self._state, move) for move in self._state.legal_actions()}
        uses = Counter(names.values())
        return {name if uses[name] == 1 else f"{name} #{move}": move for move, name in names.items()}

    def _await_move(self, text: str, valid: bool = True, task: str = "") -> Step:
        moves, seat = self._moves(), self._state.current_player()
        legal = tuple(moves)
        self._ever_listed |= moves
        shown = Step(text, valid=valid, anchor=self._view(seat), legal_actions=legal, task=task)
        return replace(shown, hint=f"Moves: {' | '.join(legal)}", for_opponent=seat != self._seat)


def choose_move(state: Any, simulations: int, rng: random.Random) -> int:
    """By MCTS with one random playout per leaf, or at random if there are no simulations."""
    import pyspiel

    if not simulations:
        return rng.choice(state.legal_actions())
    game, seed = state.get_game(), rng.getrandbits(31)
    exploration = _EXPLORATION * _stake(game)
    if game.get_type().short_name in SEARCHED_BLIND:
        return _search_blind(state, simulations, exploration, seed)
    playouts = pyspiel.RandomRolloutEvaluator(1, seed)
    bot = pyspiel.MCTSBot(game, playouts, exploration, simulations, _SEARCH_MEGABYTES, True, seed, False)
    return bot.step(state)


def _search_blind(state: Any, simulations: int, exploration: float, seed: int) -> int:
    """Information-set MCTS. OpenSpiel's C++ version is faster, but does not repeat from its seed."""
    from open_spiel.python.algorithms import ismcts, mcts

    rng = np.random.RandomState(seed)
    playouts = mcts.RandomRolloutEvaluator(1, rng)
    bot = ismcts.ISMCTSBot(state.get_game(), playouts, exploration, simulations, random_state=rng)
    bot.set_resampler(lambda true_state, player: true_state.resample_from_infostate(player, rng.random))
    return int(bot.step(state))


def _stake(game: Any) -> float:
    return max(abs(game.min_utility()), abs(game.max_utility())) or 1.0


def _name(state: Any, move: int) -> str:
    return " ".join(state.action_to_string(move).split())


def _find_move(action: str, moves: dict[str, int]) -> int | None:
    """Case is forgiven unless it matters, as between Bxc3 and bxc3 in chess."""
    action = " ".join(action.split())
    alike = [move for name, move in moves.items() if name.lower() == action.lower()]
    return moves.get(action, alike[0] if len(alike) == 1 else None)


@functools.cache
def _load_game(text: str) -> Any:
    """Reads `name` or `name(parameter=value,...)`."""
    with needs_extra(f"openspiel:{text}", "openspiel"):
        import pyspiel

    if (name := text.partition("(")[0]) not in pyspiel.registered_names():
        raise unknown_name("OpenSpiel game", name, pyspiel.registered_names())
    try:
        game = pyspiel.load_game(text)
    except (RuntimeError, LookupError) as error:
        raise UsageError(f"cannot load openspiel:{text}: {one_line(error)}") from error
    if flaw := _flaw(game, text):
        raise UsageError(f"openspiel:{text} cannot be played here: {flaw}")
    return game


def _flaw(game: Any, text: str) -> str | None:
    kind = game.get_type()
    if game.num_players() != 2:
        can_be_two = kind.min_num_players <= 2 <= kind.max_num_players
        has_setting = can_be_two and "players" in kind.parameter_specification
        advice = f"; try openspiel:{kind.short_name}(players=2)" if has_setting else ""
        return f"it needs to have 2 players, and has {game.num_players()}{advice}"
    if kind.reward_model.name != "TERMINAL":
        return "it pays rewards before the end, which OpenSpiel's MCTS does not allow"
    if kind.utility.name == "IDENTICAL":
        return "its players cooperate, so there is no opponent"
    if kind.chance_mode.name == "SAMPLED_STOCHASTIC":
        return "it draws its own luck, so a task cannot be played again"
    if kind.dynamics.name != "SEQUENTIAL":
        inner = text if "(" in text else f"{text}()"
        return f"its players move at once; try openspiel:turn_based_simultaneous_game(game={inner})"
    if not (kind.provides_information_state_string or kind.provides_observation_string):
        return "it has no text for what a player sees"
    return None
