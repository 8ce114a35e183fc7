"""Strip mining: cuts the reductions along a long axis into strips of that axis.

A likelihood of many data, or the gradient of a large minibatch, makes large values only to reduce
them. Each strip computes its own part of them, so neither registers nor code grow with the axis.
"""
