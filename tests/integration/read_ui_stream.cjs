// Reads the SSE responses in the JSON array on stdin with a real client, and prints the client's state.
const { DefaultChatTransport, readUIMessageStream } = require("ai");
const { HttpAgent } = require("@ag-ui/client");

const makeFetch = (body) => async () => new Response(body, { headers: { "content-type": "text/event-stream" } });

async function readVercel(bodies) {
  let message;
  const errors = [];
  for (const body of bodies) {
    const stream = await new DefaultChatTransport({ fetch: makeFetch(body) }).sendMessages({ messages: [] });
    const onError = (error) => errors.push(error.message);
    for await (const snapshot of readUIMessageStream({ message, stream, onError })) message = snapshot;
  }
  return { parts: message.parts, errors };
}

async function readAgUi([body]) {
  const agent = new HttpAgent({ url: "http://127.0.0.1/", fetch: makeFetch(body), threadId: "t" });
  await agent.runAgent({ runId: "r" });
  return agent.messages;
}

const bodies = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
(process.argv[2] === "vercel" ? readVercel : readAgUi)(bodies).then((state) => console.log(JSON.stringify(state)));
