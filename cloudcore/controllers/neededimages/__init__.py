"""Tells each node that has pins or bases which images the cluster still needs there. It runs on every replica.

needs       what one job, app or rollout needs, and on which nodes
controller  follows those objects, and gives each node its list
"""
