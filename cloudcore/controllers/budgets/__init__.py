"""Enforces each node's byte budget, on the replica that serves the node.

    budgets.py      what is left of a budget, who waits for it, and what transfers have reserved
    waits.py        the transfers that wait, and the words for why
    writer.py       saves the count of a node that moves bytes, and writes the BudgetExhausted condition

`cloudcore.kube.node_budget` reads the annotation and the condition.
"""

from cloudcore.controllers.budgets.budgets import NodeBudgets, Reservation

__all__ = ["NodeBudgets", "Reservation"]
