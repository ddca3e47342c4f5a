#include "supervisor/verdict/secrets.h"

#include <gtest/gtest.h>

namespace memprobe {
namespace {

/// In each word, `#` is where the secret is.
void expect_masked(const Words& pattern, const std::string& secret = "hf_AbC1") {
  Words given;
  Words wanted;
  for (const std::string& word : pattern) {
    given.push_back(replaced(word, "#", secret));
    wanted.push_back(replaced(word, "#", "REDACTED"));
  }
  EXPECT_EQ(without_secrets(given), wanted);
  EXPECT_EQ(without_secrets(wanted), wanted);
}

TEST(Secrets, TheValueOfAnOptionOrVariableThatIsNamedAsOneIsMasked) {
  for (const std::string name : {"--hf-token", "--hub_token", "--token", "--api-key", "--apiKey", "--key", "-password",
                                 "--db-pass", "--client-secret", "--use_auth_token", "--wandb.api_key"}) {
    expect_masked({"python", "train.py", name + "=#", "--epochs", "3"});
    expect_masked({"python", "train.py", name, "#", "--epochs", "3"}, "two words; & more");
    expect_masked({"sh", "-c", "python train.py " + name + " # && echo done"});
  }
  for (const std::string name : {"HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "GROQ_KEY", "+logger.api_key"})
    expect_masked({"env", name + "=#", "python", "train.py"}, "a b/c=");
}

TEST(Secrets, OneInsideAWordIsMaskedAndTheRestIsKept) {
  expect_masked({"bash", "-lc", "HF_TOKEN=# python train.py --password '#' --lr 1"});
  expect_masked({"python", "-c", "login(token=\"#\"); train()"});
  expect_masked({"--config", R"({"api_key": "#", "key": "loss"})"});
  expect_masked({"--env=WANDB_API_KEY=#"});
  expect_masked({"-H", "Authorization: Bearer #"});
}

TEST(Secrets, ThePasswordOfAUrlIsMasked) {
  expect_masked({"--db=postgresql://ada:#@db:5432/runs"}, "p@ss:w");
  expect_masked({"s3://AKIA123:#@bucket/x"}, "wJalr/K7MDENG");
  expect_masked({"redis://:#@cache", "https://#@example.org/repo.git"});
  expect_masked({"https://example.org/a.bin?X-Amz-Signature=#&part=2"});
}

TEST(Secrets, WhatOnlyLooksLikeOneIsKept) {
  for (const Words& command : std::vector<Words>{
           {"--max-new-tokens", "20", "--tokenizer=gpt2", "--pad-token", "<pad>", "--eos_token_id=2"},
           {"--token-file", "a.txt", "--password-stdin", "b.py", "--sort-key=loss", "--two-pass", "c.py"},
           {"--use-auth-token", "--epochs", "3", "--use_auth_token", "True", "--no-token", "d.py", "--token"},
           {"sh", "-c", "python train.py --token $HF_TOKEN --secret \"${KEY}\""},
           {"python", "-c", "for token in text: print(sorted(token, key=len), token==1)"},
           {"ssh://git@example.org/repo.git", "http://localhost:8000/a@b", "token", "secret.py", "", "="}})
    EXPECT_EQ(without_secrets(command), command);
}

}  // namespace
}  // namespace memprobe
