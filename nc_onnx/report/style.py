"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #fff; --card: #f5f6f8; --ink: #1b1f24; --soft: #59626d;
  --rule: #d8dce2; --own: #2f6fce; --sum: #b46a00; --good: #177a3d; --bad: #c62f2f;
  --unsure: #946200 }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --card: #1e232a; --ink: #e7eaee; --soft: #9ea8b4; --rule: #353c46;
    --own: #6ea8ff; --sum: #f0b04a; --good: #58c982; --bad: #ff7b72; --unsure: #e3b341 } }
* { box-sizing: border-box }
body { margin: 0 auto; padding: 28px 20px 48px; max-width: 980px; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0 0 4px; font-size: 26px; line-height: 1.25; color: var(--tone) }
h2 { margin: 36px 0 6px; font-size: 19px }
p { margin: 6px 0 }
header { padding: 16px 20px; border-left: 5px solid var(--tone); background: var(--card) }
.good { --tone: var(--good) } .bad { --tone: var(--bad) } .unsure { --tone: var(--unsure) }
.soft, figcaption, th, dt, small { color: var(--soft) }
dl, .figures { display: grid; gap: 12px; margin: 12px 0 }
dl { grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)) }
.figures { grid-template-columns: repeat(auto-fill, minmax(min(100%, 380px), 1fr)) }
dl div, figure, pre { margin: 0; padding: 12px 14px; border-radius: 6px; background: var(--card) }
dd { margin: 0; font-size: 24px; font-weight: 600 }
dd small { display: block; font-size: 13px; font-weight: 400 }
figure { display: flex; flex-direction: column; gap: 6px }
figure svg { margin-top: auto }
figcaption { font-size: 13px }
code, pre { font: 13px/1.45 ui-monospace, monospace; color: var(--ink) }
pre { margin: 8px 0; max-height: 420px; overflow: auto; user-select: all; white-space: pre-wrap }
ul { margin: 12px 0; padding-left: 20px }
li { margin: 4px 0 }
summary { padding: 6px 0; cursor: pointer; color: var(--own) }
.wide { overflow-x: auto }
.wide > svg, .wide > table { min-width: 640px }
table { width: 100%; border-collapse: collapse; font-size: 14px }
th, td { padding: 5px 8px; border-bottom: 1px solid var(--rule); text-align: left;
  vertical-align: baseline }
th { font-weight: 500; white-space: nowrap }
td small { display: block }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.word { overflow-wrap: normal }
b.good, b.bad { color: var(--tone) }
svg { display: block; width: 100% }
text { fill: var(--soft); font-size: 12px }
.marked { fill: var(--ink); font-weight: 600; stroke: var(--page); stroke-width: 3;
  paint-order: stroke }
figure .marked { stroke: none }
.grid { stroke: var(--rule) }
.limit { stroke: var(--soft); stroke-dasharray: 5 5 }
.own { fill: var(--own); color: var(--own) }
.blamed { fill: var(--bad); color: var(--bad) }
.accumulated { fill: none; stroke: var(--sum); color: var(--sum); stroke-width: 2;
  stroke-linejoin: round; stroke-linecap: round }
.range { fill: var(--good); fill-opacity: .13; stroke: var(--good); stroke-opacity: .6 }
.legend { display: flex; flex-wrap: wrap; gap: 0 20px; font-size: 14px }
"""
