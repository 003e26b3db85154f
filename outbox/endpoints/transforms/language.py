"""Parses a template, and puts Liquid's rules for output and comparison in place of Python's."""

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from liquid import BoundTemplate, Environment, Expression, Node, RenderContext, is_undefined
from liquid.builtin.content import ContentNode
from liquid.builtin.expressions import logical
from liquid.builtin.expressions.primitive import StringLiteral
from liquid.builtin.output import OutputNode
from liquid.builtin.tags.case_tag import MultiExpressionBlockNode
from liquid.builtin.tags.cycle_tag import CycleNode

from outbox.endpoints.transforms import escaping, liquid_filters
from outbox.endpoints.transforms.values import (
    contains,
    is_equal,
    is_ordered,
    to_json,
    to_list,
    to_text,
)

LIQUID = Environment()
liquid_filters.install(LIQUID)
del LIQUID.tags["include"], LIQUID.tags["render"]

_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    logical.EqExpression: is_equal,
    logical.NeExpression: lambda left, right: not is_equal(left, right),
    logical.LtExpression: partial(is_ordered, operator.lt),
    logical.LeExpression: partial(is_ordered, operator.le),
    logical.GtExpression: partial(is_ordered, operator.gt),
    logical.GeExpression: partial(is_ordered, operator.ge),
    logical.ContainsExpression: contains,
}


class _Call(Expression):
    """Gives a function the values of other expressions, with null for what is missing."""

    def __init__(self, function: Callable[..., object], *operands: Expression) -> None:
        super().__init__(operands[0].token)
        self._function, self._operands = function, operands

    def evaluate(self, context: RenderContext) -> object:
        values = [operand.evaluate(context) for operand in self._operands]
        return self._function(*[None if is_undefined(value) else value for value in values])

    def children(self) -> list[Expression]:
        return list(self._operands)


@lru_cache(maxsize=256)
def parse(source: str) -> BoundTemplate:
    template = LIQUID.from_string(source)
    context, nodes = RenderContext(template), list(template.nodes)
    while nodes:
        nodes += (node := nodes.pop()).children(context)
        _adapt_node(node)
    return template


def _adapt_node(node: Node) -> None:
    for expression in node.expressions():
        _adapt(expression)
    if isinstance(node, ContentNode):
        node.text = escaping.Verbatim(node.text)
    elif isinstance(node, OutputNode):
        node.expression = _Call(_printed, node.expression)
    elif isinstance(node, CycleNode):
        node.args = [_Call(_printed, one) for one in node.args]
    elif isinstance(node, MultiExpressionBlockNode):
        when: Any = node.expression
        node.expression = _Call(_matches, when.left, *when.children())  # type: ignore[assignment]


def _adapt(expression: Any) -> Any:
    if isinstance(expression, StringLiteral):
        expression.value = escaping.literal(str(expression.value))
    elif isinstance(expression, logical.BooleanExpression):
        expression.expression = _adapt(expression.expression)
    elif isinstance(expression, logical.LogicalAndExpression | logical.LogicalOrExpression):
        expression.left, expression.right = map(_adapt, expression.children())
    elif comparison := _COMPARISONS.get(type(expression)):
        return _Call(comparison, *map(_adapt, expression.children()))
    else:
        for child in expression.children():
            _adapt(child)
    return expression


def _printed(value: Any) -> str:
    if not isinstance(value, list | tuple):
        return to_text(value)
    joined = escaping.Joined("".join(map(to_text, to_list(value))))
    joined.array = to_json(value)
    return joined


def _matches(value: Any, *options: Any) -> list[bool]:
    return [is_equal(value, option) for option in options]
