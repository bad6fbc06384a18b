"""Writes trips.csv: made-up messages that name two cities, and the one that the writer is going to."""

import csv
from itertools import permutations
from pathlib import Path
from random import Random

CITIES = ["Paris", "Rome", "Berlin", "Madrid", "Oslo", "Vienna", "Dublin", "Lisbon", "Prague", "Athens", "Cairo"]
CITIES += ["Tokyo", "Delhi", "Lima", "Boston", "Denver", "Sydney", "Toronto", "Seoul", "Nairobi", "Miami", "Milan"]
MESSAGES = [
    "I need a ticket from {origin} to {to}.",
    "Book me a flight to {to} from {origin}.",
    "We leave {origin} on Monday and land in {to}.",
    "My meeting is in {to}, but I am still in {origin}.",
    "After a week in {origin}, we are heading for {to}.",
    "Is there a train to {to}? I live in {origin}.",
]

rng = Random(0)
with Path("trips.csv").open("w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow(["Message", "Answer"])
    for origin, to in permutations(CITIES, 2):
        writer.writerow([rng.choice(MESSAGES).format(origin=origin, to=to), to])
