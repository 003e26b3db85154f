"""The style sheet with the owner's colour and theme, since the pages allow no inline style."""

from starlette.requests import Request
from starlette.responses import Response

# Above this relative luminance (WCAG 2), white text has a contrast of less than 4.5 to 1.
_BRIGHTEST_UNDER_WHITE = 0.183


async def serve(request: Request) -> Response:
    settings = request.app.state.settings
    color, scheme = settings.portal_color, settings.portal_theme.replace("system", "light dark")
    colors = f"--accent: {color}; --on-accent: {text_color_on(color)};"
    css = f":root:root {{ color-scheme: {scheme}; {colors} }}\n"
    return Response(css, headers={"Cache-Control": "max-age=300"}, media_type="text/css")


def text_color_on(color: str) -> str:
    red, green, blue = (_linear(channel / 255) for channel in bytes.fromhex(color[1:]))
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#000" if luminance > _BRIGHTEST_UNDER_WHITE else "#fff"


def _linear(value: float) -> float:
    return value / 12.92 if value <= 0.04045 else float(((value + 0.055) / 1.055) ** 2.4)
