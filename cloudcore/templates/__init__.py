"""ConfigMaps that are filled in for each node. No I/O.

`values` is what a template may read of a Node, `syntax` parses one text, and `template` is a whole ConfigMap.
`store` has the templates and values that are in use, and `cloudcore.desired` delivers what it fills in.
"""
