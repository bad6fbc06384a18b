"""Actors that need no model."""

from random import Random

from engine.envs.contract import Reply, ScriptedPolicy
from engine.rollouts.collector import Actor, Response


def scripted_actor(policy: ScriptedPolicy) -> Actor:
    return lambda requests: [Response(Reply(policy(each.episode, Random(each.seed)))) for each in requests]


def fixed_actor(reply: Reply) -> Actor:
    return lambda requests: [Response(reply)] * len(requests)
