def render(result, findings): return ""
