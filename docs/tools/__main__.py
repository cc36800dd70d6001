from docs.tools.regions import DOCS, filled

for page in DOCS.glob("*.md"):
    if (text := filled(page.read_text())) != page.read_text():
        page.write_text(text)
        print(f"rewrote docs/{page.name}")
