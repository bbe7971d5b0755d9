"""Indexes a few texts with LangChain and with LlamaIndex, and prints what each finds for some questions."""

import json
import sys

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.embeddings.openai import OpenAIEmbedding

url, model, (texts, questions) = *sys.argv[1:3], json.loads(sys.argv[3])

embeddings = OpenAIEmbeddings(model=model, base_url=url, api_key="unused", check_embedding_ctx_length=False)
store = InMemoryVectorStore.from_texts(texts, embeddings)
by_langchain = [store.similarity_search(question, k=1)[0].page_content for question in questions]

embedder = OpenAIEmbedding(model_name=model, api_base=url, api_key="unused")
index = VectorStoreIndex(
    [TextNode(text=text) for text in texts], embed_model=embedder, transformations=[lambda nodes: nodes]
)
by_llama_index = [index.as_retriever(similarity_top_k=1).retrieve(question)[0].text for question in questions]

print(json.dumps([by_langchain, by_llama_index]))
