# @package _global_
# K3 as it is: no change.
{}
