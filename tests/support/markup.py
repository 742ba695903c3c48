"""Text that would act if a page or a markdown file took it for its own."""

# With no slash, so that it can name a file too.
TAG = "<img src=x onerror=\"document.title='hacked'\">"
ENDINGS = "</script></style></pre></code></title>--><!--<script>document.title='hacked'</script>"
MARKDOWN = "`` | @someone [link](https://example.org) **bold** ```\\|"
HOSTILE = f"'\"{TAG}{ENDINGS}{MARKDOWN} {{{{ 7 * 191 }}}}"
