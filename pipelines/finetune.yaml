# PIPELINE DEFINITION
# Name: finetune
# Description: Fine-tune a language model on a dataset, and compare the best checkpoint with its base.
# Inputs:
#    batch_size: int [Default: 8.0]
#    dataset: str
#    dataset_split: str [Default: 'train']
#    dataset_subset: str [Default: '']
#    dtype: str [Default: 'auto']
#    epochs: int [Default: 3.0]
#    eval_dataset: str [Default: '']
#    eval_fraction: float [Default: 0.05]
#    eval_split: str [Default: '']
#    eval_steps: str [Default: 'auto']
#    export: str [Default: 'both']
#    generate_samples: int [Default: 32.0]
#    hf_secret: str [Default: 'kfp-finetune-hf']
#    learning_rate: str [Default: 'auto']
#    lora_alpha: str [Default: 'auto']
#    lora_dropout: float [Default: 0.0]
#    lora_rank: int [Default: 16.0]
#    lora_targets: str [Default: 'all']
#    max_length: str [Default: 'auto']
#    max_new_tokens: str [Default: 'auto']
#    max_steps: str [Default: 'auto']
#    method: str [Default: 'lora']
#    micro_batch_tokens: str [Default: 'auto']
#    min_delta: float [Default: 0.0]
#    min_improvement: float [Default: 0.0]
#    model: str
#    on_bad_row: str [Default: 'fail']
#    output: str [Default: '']
#    patience: int [Default: 3.0]
#    prompt_column: str [Default: '']
#    pvc_name: str [Default: 'kfp-finetune']
#    response_column: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    s3_secret: str [Default: 'kfp-finetune-s3']
#    seed: int [Default: 0.0]
#    system_prompt: str [Default: '']
components:
  comp-check-settings:
    executorLabel: exec-check-settings
    inputDefinitions:
      parameters:
        batch_size:
          defaultValue: 8.0
          description: Rows per optimiser step.
          isOptional: true
          parameterType: NUMBER_INTEGER
        dataset:
          description: 'The rows to learn from, as CSV, JSON Lines or Parquet: s3://bucket/key,
            hf://org/name[@revision], pvc://claim/path, a file or a folder.'
          parameterType: STRING
        dataset_split:
          defaultValue: train
          description: The split of an hf:// dataset to learn from.
          isOptional: true
          parameterType: STRING
        dataset_subset:
          defaultValue: ''
          description: The subset (configuration) of an hf:// dataset that has several.
          isOptional: true
          parameterType: STRING
        dtype:
          defaultValue: auto
          description: 'Precision of the computation and the export. auto: bf16 on
            a GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
          isOptional: true
          parameterType: STRING
        epochs:
          defaultValue: 3.0
          description: Passes over the training rows.
          isOptional: true
          parameterType: NUMBER_INTEGER
        eval_dataset:
          defaultValue: ''
          description: 'Separate rows to evaluate on. Empty: hold out part of the
            dataset.'
          isOptional: true
          parameterType: STRING
        eval_fraction:
          defaultValue: 0.05
          description: Share of the rows held out when there is no separate evaluation
            set.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        eval_split:
          defaultValue: ''
          description: The split to evaluate on, of an hf:// eval_dataset or else
            of the dataset.
          isOptional: true
          parameterType: STRING
        eval_steps:
          defaultValue: auto
          description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
            in the run.'
          isOptional: true
          parameterType: STRING
        export:
          defaultValue: both
          description: 'Write the merged model, the adapter, or all the method has.
            One of: both, merged, adapter.'
          isOptional: true
          parameterType: STRING
        generate_samples:
          defaultValue: 32.0
          description: 'Held-out rows that both models answer. 0: none.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        hf_secret:
          defaultValue: kfp-finetune-hf
          description: Name of the Secret with the key HF_TOKEN. It need not exist.
          isOptional: true
          parameterType: STRING
        learning_rate:
          defaultValue: auto
          description: 'Peak learning rate. auto: 2e-4 for lora, 2e-5 for full.'
          isOptional: true
          parameterType: STRING
        lora_alpha:
          defaultValue: auto
          description: 'The adapter is scaled by lora_alpha / lora_rank. auto: twice
            the rank.'
          isOptional: true
          parameterType: STRING
        lora_dropout:
          defaultValue: 0.0
          description: Dropout on the adapter's input.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        lora_rank:
          defaultValue: 16.0
          description: Rank of the adapter.
          isOptional: true
          parameterType: NUMBER_INTEGER
        lora_targets:
          defaultValue: all
          description: 'Layers to adapt: all, or some of q_proj, k_proj, v_proj, o_proj,
            gate_proj, up_proj, down_proj, with commas.'
          isOptional: true
          parameterType: STRING
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        max_new_tokens:
          defaultValue: auto
          description: 'Most tokens in a generated answer. auto: a quarter more than
            the longest reference, and at least 32.'
          isOptional: true
          parameterType: STRING
        max_steps:
          defaultValue: auto
          description: 'Optimiser steps, over as many epochs as they take. auto: epochs
            decides.'
          isOptional: true
          parameterType: STRING
        method:
          defaultValue: lora
          description: 'Train a small LoRA adapter, or every weight. One of: lora,
            full.'
          isOptional: true
          parameterType: STRING
        micro_batch_tokens:
          defaultValue: auto
          description: Most tokens computed at once. Lower it to save memory; results
            stay the same.
          isOptional: true
          parameterType: STRING
        min_delta:
          defaultValue: 0.0
          description: The drop in held-out loss that counts as progress.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        min_improvement:
          defaultValue: 0.0
          description: 'Relative drop in held-out loss below which the run is rejected
            (0.05 is 5 percent). 0: any drop will do.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        model:
          description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path or a folder.'
          parameterType: STRING
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
          isOptional: true
          parameterType: STRING
        output:
          defaultValue: ''
          description: 'The folder or pvc://claim/path that receives the model and
            the report. Empty: a folder in the store, named after the model and the
            dataset.'
          isOptional: true
          parameterType: STRING
        patience:
          defaultValue: 3.0
          description: 'Stop after this many evaluations without progress. 0: never
            stop early.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        prompt_column:
          defaultValue: ''
          description: 'The column with the user''s message. Empty: recognise the
            usual names.'
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          description: The column with the answer to learn. Goes with prompt_column.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        s3_secret:
          defaultValue: kfp-finetune-s3
          description: Name of the Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
            It need not exist.
          isOptional: true
          parameterType: STRING
        seed:
          defaultValue: 0.0
          description: Seed of the row order and the adapter's start.
          isOptional: true
          parameterType: NUMBER_INTEGER
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        output:
          description: The folder that will receive the result.
          parameterType: STRING
        run_settings:
          description: All the settings as JSON, for the report.
          parameterType: STRING
  comp-deliver:
    executorLabel: exec-deliver
    inputDefinitions:
      parameters:
        output:
          description: The folder or pvc://claim/path to fill.
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        report:
          description: The output of report.
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        training:
          description: The output of train.
          parameterType: STRING
    outputDefinitions:
      parameters:
        output:
          description: The folder with model/, adapter/, metrics.jsonl, result.json
            and report.html.
          parameterType: STRING
  comp-download-dataset:
    executorLabel: exec-download-dataset
    inputDefinitions:
      parameters:
        dataset:
          description: 'The rows to learn from, as CSV, JSON Lines or Parquet: s3://bucket/key,
            hf://org/name[@revision], pvc://claim/path, a file or a folder.'
          parameterType: STRING
        dataset_split:
          defaultValue: train
          description: The split of an hf:// dataset to learn from.
          isOptional: true
          parameterType: STRING
        dataset_subset:
          defaultValue: ''
          description: The subset (configuration) of an hf:// dataset that has several.
          isOptional: true
          parameterType: STRING
        eval_dataset:
          defaultValue: ''
          description: 'Separate rows to evaluate on. Empty: hold out part of the
            dataset.'
          isOptional: true
          parameterType: STRING
        eval_split:
          defaultValue: ''
          description: The split to evaluate on, of an hf:// eval_dataset or else
            of the dataset.
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        dataset:
          description: The folder of the training files; a file that needs no download
            stays a file.
          parameterType: STRING
        eval_dataset:
          description: The same for the evaluation set. Empty if there is none.
          parameterType: STRING
  comp-download-model:
    executorLabel: exec-download-model
    inputDefinitions:
      parameters:
        model:
          description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path or a folder.'
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        model:
          description: The model's folder. To alter the model, write a copy elsewhere
            in the store.
          parameterType: STRING
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      parameters:
        data:
          description: The output of prepare_dataset.
          parameterType: STRING
        dtype:
          defaultValue: auto
          description: 'Precision of the computation and the export. auto: bf16 on
            a GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
          isOptional: true
          parameterType: STRING
        generate_samples:
          defaultValue: 32.0
          description: 'Held-out rows that both models answer. 0: none.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        max_new_tokens:
          defaultValue: auto
          description: 'Most tokens in a generated answer. auto: a quarter more than
            the longest reference, and at least 32.'
          isOptional: true
          parameterType: STRING
        micro_batch_tokens:
          defaultValue: auto
          description: Most tokens computed at once. Lower it to save memory; results
            stay the same.
          isOptional: true
          parameterType: STRING
        model:
          description: 'The base model: the output of download_model, or any model
            location.'
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        tuned_model:
          description: The output of train, any model location, or the folder of a
            LoRA adapter.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: Loss, perplexity and exact match of both models.
      parameters:
        evaluation:
          description: 'The folder with evaluation.json: the scores, and both models''
            answers.'
          parameterType: STRING
  comp-prepare-dataset:
    executorLabel: exec-prepare-dataset
    inputDefinitions:
      parameters:
        dataset:
          description: The output of download_dataset, or any dataset location.
          parameterType: STRING
        eval_dataset:
          defaultValue: ''
          description: 'Separate rows to evaluate on. Empty: hold out part of the
            dataset.'
          isOptional: true
          parameterType: STRING
        eval_fraction:
          defaultValue: 0.05
          description: Share of the rows held out when there is no separate evaluation
            set.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        model:
          description: The output of download_model, or any model location.
          parameterType: STRING
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
          isOptional: true
          parameterType: STRING
        prompt_column:
          defaultValue: ''
          description: 'The column with the user''s message. Empty: recognise the
            usual names.'
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          description: The column with the answer to learn. Goes with prompt_column.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: Counts of rows.
      parameters:
        data:
          description: The folder of the training and held-out shards, with report.json.
          parameterType: STRING
  comp-report:
    executorLabel: exec-report
    inputDefinitions:
      parameters:
        evaluation:
          description: The output of evaluate.
          parameterType: STRING
        min_improvement:
          defaultValue: 0.0
          description: 'Relative drop in held-out loss below which the run is rejected
            (0.05 is 5 percent). 0: any drop will do.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        run_settings:
          defaultValue: '{}'
          description: A JSON object of further settings to list, such as check_settings
            gives.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        training:
          description: The output of train.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        html:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
          description: The page, for the Visualizations tab.
      parameters:
        report:
          description: The folder with result.json and report.html.
          parameterType: STRING
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      parameters:
        batch_size:
          defaultValue: 8.0
          description: Rows per optimiser step.
          isOptional: true
          parameterType: NUMBER_INTEGER
        data:
          description: The output of prepare_dataset.
          parameterType: STRING
        dtype:
          defaultValue: auto
          description: 'Precision of the computation and the export. auto: bf16 on
            a GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
          isOptional: true
          parameterType: STRING
        epochs:
          defaultValue: 3.0
          description: Passes over the training rows.
          isOptional: true
          parameterType: NUMBER_INTEGER
        eval_steps:
          defaultValue: auto
          description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
            in the run.'
          isOptional: true
          parameterType: STRING
        export:
          defaultValue: both
          description: 'Write the merged model, the adapter, or all the method has.
            One of: both, merged, adapter.'
          isOptional: true
          parameterType: STRING
        learning_rate:
          defaultValue: auto
          description: 'Peak learning rate. auto: 2e-4 for lora, 2e-5 for full.'
          isOptional: true
          parameterType: STRING
        lora_alpha:
          defaultValue: auto
          description: 'The adapter is scaled by lora_alpha / lora_rank. auto: twice
            the rank.'
          isOptional: true
          parameterType: STRING
        lora_dropout:
          defaultValue: 0.0
          description: Dropout on the adapter's input.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        lora_rank:
          defaultValue: 16.0
          description: Rank of the adapter.
          isOptional: true
          parameterType: NUMBER_INTEGER
        lora_targets:
          defaultValue: all
          description: 'Layers to adapt: all, or some of q_proj, k_proj, v_proj, o_proj,
            gate_proj, up_proj, down_proj, with commas.'
          isOptional: true
          parameterType: STRING
        max_steps:
          defaultValue: auto
          description: 'Optimiser steps, over as many epochs as they take. auto: epochs
            decides.'
          isOptional: true
          parameterType: STRING
        method:
          defaultValue: lora
          description: 'Train a small LoRA adapter, or every weight. One of: lora,
            full.'
          isOptional: true
          parameterType: STRING
        micro_batch_tokens:
          defaultValue: auto
          description: Most tokens computed at once. Lower it to save memory; results
            stay the same.
          isOptional: true
          parameterType: STRING
        min_delta:
          defaultValue: 0.0
          description: The drop in held-out loss that counts as progress.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        model:
          description: The output of download_model, or any model location.
          parameterType: STRING
        output:
          defaultValue: ''
          description: 'A folder to append metrics.jsonl to while training. Empty:
            none.'
          isOptional: true
          parameterType: STRING
        patience:
          defaultValue: 3.0
          description: 'Stop after this many evaluations without progress. 0: never
            stop early.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        seed:
          defaultValue: 0.0
          description: Seed of the row order and the adapter's start.
          isOptional: true
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      parameters:
        training:
          description: The folder with model/, adapter/, metrics.jsonl and training.json.
          parameterType: STRING
        tuned_model:
          description: 'The merged model, or the adapter under export=adapter. Empty
            if no

            checkpoint beat the base model.'
          parameterType: STRING
deploymentSpec:
  executors:
    exec-check-settings:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - check_settings
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef check_settings(\n    model: str,\n    dataset: str,\n    eval_dataset:\
          \ str = '',\n    dataset_subset: str = '',\n    dataset_split: str = 'train',\n\
          \    eval_split: str = '',\n    prompt_column: str = '',\n    response_column:\
          \ str = '',\n    system_prompt: str = '',\n    on_bad_row: str = 'fail',\n\
          \    max_length: str = 'auto',\n    eval_fraction: float = 0.05,\n    generate_samples:\
          \ int = 32,\n    max_new_tokens: str = 'auto',\n    method: str = 'lora',\n\
          \    lora_rank: int = 16,\n    lora_alpha: str = 'auto',\n    lora_dropout:\
          \ float = 0.0,\n    lora_targets: str = 'all',\n    export: str = 'both',\n\
          \    learning_rate: str = 'auto',\n    epochs: int = 3,\n    max_steps:\
          \ str = 'auto',\n    batch_size: int = 8,\n    seed: int = 0,\n    eval_steps:\
          \ str = 'auto',\n    patience: int = 3,\n    min_delta: float = 0.0,\n \
          \   dtype: str = 'auto',\n    micro_batch_tokens: str = 'auto',\n    min_improvement:\
          \ float = 0.0,\n    output: str = '',\n    pvc_name: str = 'kfp-finetune',\n\
          \    s3_endpoint: str = '',\n    s3_region: str = '',\n    hf_secret: str\
          \ = 'kfp-finetune-hf',\n    s3_secret: str = 'kfp-finetune-s3',\n) -> NamedTuple(\"\
          Outputs\", [('output', str), ('run_settings', str)]):\n    arguments = dict(locals())\n\
          \    from kfp_finetune.components import run_step\n\n    return run_step('check_settings',\
          \ arguments)\n\n"
        image: kfp-finetune:0.1.0
    exec-deliver:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - deliver
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef deliver(\n    training: str,\n    report: str,\n    output: str,\n\
          \    pvc_name: str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region:\
          \ str = '',\n) -> NamedTuple(\"Outputs\", [('output', str)]):\n    arguments\
          \ = dict(locals())\n    from kfp_finetune.components import run_step\n\n\
          \    return run_step('deliver', arguments)\n\n"
        image: kfp-finetune:0.1.0
    exec-download-dataset:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download_dataset
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef download_dataset(\n    dataset: str,\n    eval_dataset: str =\
          \ '',\n    dataset_subset: str = '',\n    dataset_split: str = 'train',\n\
          \    eval_split: str = '',\n    pvc_name: str = 'kfp-finetune',\n    s3_endpoint:\
          \ str = '',\n    s3_region: str = '',\n) -> NamedTuple(\"Outputs\", [('dataset',\
          \ str), ('eval_dataset', str)]):\n    arguments = dict(locals())\n    from\
          \ kfp_finetune.components import run_step\n\n    return run_step('download_dataset',\
          \ arguments)\n\n"
        image: kfp-finetune:0.1.0
    exec-download-model:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download_model
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef download_model(\n    model: str,\n    pvc_name: str = 'kfp-finetune',\n\
          \    s3_endpoint: str = '',\n    s3_region: str = '',\n) -> NamedTuple(\"\
          Outputs\", [('model', str)]):\n    arguments = dict(locals())\n    from\
          \ kfp_finetune.components import run_step\n\n    return run_step('download_model',\
          \ arguments)\n\n"
        image: kfp-finetune:0.1.0
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(\n    model: str,\n    tuned_model: str,\n    data:\
          \ str,\n    metrics: dsl.Output[dsl.Metrics],\n    generate_samples: int\
          \ = 32,\n    max_new_tokens: str = 'auto',\n    dtype: str = 'auto',\n \
          \   micro_batch_tokens: str = 'auto',\n    pvc_name: str = 'kfp-finetune',\n\
          \    s3_endpoint: str = '',\n    s3_region: str = '',\n) -> NamedTuple(\"\
          Outputs\", [('evaluation', str)]):\n    arguments = dict(locals())\n   \
          \ from kfp_finetune.components import run_step\n\n    return run_step('evaluate',\
          \ arguments)\n\n"
        image: kfp-finetune:0.1.0
    exec-prepare-dataset:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare_dataset
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef prepare_dataset(\n    dataset: str,\n    model: str,\n    metrics:\
          \ dsl.Output[dsl.Metrics],\n    prompt_column: str = '',\n    response_column:\
          \ str = '',\n    system_prompt: str = '',\n    on_bad_row: str = 'fail',\n\
          \    max_length: str = 'auto',\n    eval_fraction: float = 0.05,\n    pvc_name:\
          \ str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region: str\
          \ = '',\n    eval_dataset: str = '',\n) -> NamedTuple(\"Outputs\", [('data',\
          \ str)]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('prepare_dataset', arguments)\n\
          \n"
        image: kfp-finetune:0.1.0
    exec-report:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - report
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef report(\n    training: str,\n    evaluation: str,\n    html:\
          \ dsl.Output[dsl.HTML],\n    min_improvement: float = 0.0,\n    pvc_name:\
          \ str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region: str\
          \ = '',\n    run_settings: str = '{}',\n) -> NamedTuple(\"Outputs\", [('report',\
          \ str)]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('report', arguments)\n\n"
        image: kfp-finetune:0.1.0
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(\n    model: str,\n    data: str,\n    method: str = 'lora',\n\
          \    lora_rank: int = 16,\n    lora_alpha: str = 'auto',\n    lora_dropout:\
          \ float = 0.0,\n    lora_targets: str = 'all',\n    export: str = 'both',\n\
          \    learning_rate: str = 'auto',\n    epochs: int = 3,\n    max_steps:\
          \ str = 'auto',\n    batch_size: int = 8,\n    seed: int = 0,\n    eval_steps:\
          \ str = 'auto',\n    patience: int = 3,\n    min_delta: float = 0.0,\n \
          \   dtype: str = 'auto',\n    micro_batch_tokens: str = 'auto',\n    pvc_name:\
          \ str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region: str\
          \ = '',\n    output: str = '',\n) -> NamedTuple(\"Outputs\", [('training',\
          \ str), ('tuned_model', str)]):\n    arguments = dict(locals())\n    from\
          \ kfp_finetune.components import run_step\n\n    return run_step('train',\
          \ arguments)\n\n"
        image: kfp-finetune:0.1.0
pipelineInfo:
  description: Fine-tune a language model on a dataset, and compare the best checkpoint
    with its base.
  name: finetune
root:
  dag:
    tasks:
      check-settings:
        cachingOptions: {}
        componentRef:
          name: comp-check-settings
        inputs:
          parameters:
            batch_size:
              componentInputParameter: batch_size
            dataset:
              componentInputParameter: dataset
            dataset_split:
              componentInputParameter: dataset_split
            dataset_subset:
              componentInputParameter: dataset_subset
            dtype:
              componentInputParameter: dtype
            epochs:
              componentInputParameter: epochs
            eval_dataset:
              componentInputParameter: eval_dataset
            eval_fraction:
              componentInputParameter: eval_fraction
            eval_split:
              componentInputParameter: eval_split
            eval_steps:
              componentInputParameter: eval_steps
            export:
              componentInputParameter: export
            generate_samples:
              componentInputParameter: generate_samples
            hf_secret:
              componentInputParameter: hf_secret
            learning_rate:
              componentInputParameter: learning_rate
            lora_alpha:
              componentInputParameter: lora_alpha
            lora_dropout:
              componentInputParameter: lora_dropout
            lora_rank:
              componentInputParameter: lora_rank
            lora_targets:
              componentInputParameter: lora_targets
            max_length:
              componentInputParameter: max_length
            max_new_tokens:
              componentInputParameter: max_new_tokens
            max_steps:
              componentInputParameter: max_steps
            method:
              componentInputParameter: method
            micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            min_delta:
              componentInputParameter: min_delta
            min_improvement:
              componentInputParameter: min_improvement
            model:
              componentInputParameter: model
            on_bad_row:
              componentInputParameter: on_bad_row
            output:
              componentInputParameter: output
            patience:
              componentInputParameter: patience
            prompt_column:
              componentInputParameter: prompt_column
            pvc_name:
              componentInputParameter: pvc_name
            response_column:
              componentInputParameter: response_column
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            s3_secret:
              componentInputParameter: s3_secret
            seed:
              componentInputParameter: seed
            system_prompt:
              componentInputParameter: system_prompt
        taskInfo:
          name: check-settings
      deliver:
        cachingOptions: {}
        componentRef:
          name: comp-deliver
        dependentTasks:
        - check-settings
        - report
        - train
        inputs:
          parameters:
            output:
              taskOutputParameter:
                outputParameterKey: output
                producerTask: check-settings
            pvc_name:
              componentInputParameter: pvc_name
            report:
              taskOutputParameter:
                outputParameterKey: report
                producerTask: report
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            training:
              taskOutputParameter:
                outputParameterKey: training
                producerTask: train
        taskInfo:
          name: deliver
      download-dataset:
        cachingOptions: {}
        componentRef:
          name: comp-download-dataset
        dependentTasks:
        - check-settings
        inputs:
          parameters:
            dataset:
              componentInputParameter: dataset
            dataset_split:
              componentInputParameter: dataset_split
            dataset_subset:
              componentInputParameter: dataset_subset
            eval_dataset:
              componentInputParameter: eval_dataset
            eval_split:
              componentInputParameter: eval_split
            pvc_name:
              componentInputParameter: pvc_name
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
        taskInfo:
          name: download-dataset
      download-model:
        cachingOptions: {}
        componentRef:
          name: comp-download-model
        dependentTasks:
        - download-dataset
        inputs:
          parameters:
            model:
              componentInputParameter: model
            pvc_name:
              componentInputParameter: pvc_name
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
        taskInfo:
          name: download-model
      evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - download-model
        - prepare-dataset
        - train
        inputs:
          parameters:
            data:
              taskOutputParameter:
                outputParameterKey: data
                producerTask: prepare-dataset
            dtype:
              componentInputParameter: dtype
            generate_samples:
              componentInputParameter: generate_samples
            max_new_tokens:
              componentInputParameter: max_new_tokens
            micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            model:
              taskOutputParameter:
                outputParameterKey: model
                producerTask: download-model
            pvc_name:
              componentInputParameter: pvc_name
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            tuned_model:
              taskOutputParameter:
                outputParameterKey: tuned_model
                producerTask: train
        taskInfo:
          name: evaluate
      prepare-dataset:
        cachingOptions: {}
        componentRef:
          name: comp-prepare-dataset
        dependentTasks:
        - download-dataset
        - download-model
        inputs:
          parameters:
            dataset:
              taskOutputParameter:
                outputParameterKey: dataset
                producerTask: download-dataset
            eval_dataset:
              taskOutputParameter:
                outputParameterKey: eval_dataset
                producerTask: download-dataset
            eval_fraction:
              componentInputParameter: eval_fraction
            max_length:
              componentInputParameter: max_length
            model:
              taskOutputParameter:
                outputParameterKey: model
                producerTask: download-model
            on_bad_row:
              componentInputParameter: on_bad_row
            prompt_column:
              componentInputParameter: prompt_column
            pvc_name:
              componentInputParameter: pvc_name
            response_column:
              componentInputParameter: response_column
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            system_prompt:
              componentInputParameter: system_prompt
        taskInfo:
          name: prepare-dataset
      report:
        cachingOptions: {}
        componentRef:
          name: comp-report
        dependentTasks:
        - check-settings
        - evaluate
        - train
        inputs:
          parameters:
            evaluation:
              taskOutputParameter:
                outputParameterKey: evaluation
                producerTask: evaluate
            min_improvement:
              componentInputParameter: min_improvement
            pvc_name:
              componentInputParameter: pvc_name
            run_settings:
              taskOutputParameter:
                outputParameterKey: run_settings
                producerTask: check-settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            training:
              taskOutputParameter:
                outputParameterKey: training
                producerTask: train
        taskInfo:
          name: report
      train:
        cachingOptions: {}
        componentRef:
          name: comp-train
        dependentTasks:
        - check-settings
        - download-model
        - prepare-dataset
        inputs:
          parameters:
            batch_size:
              componentInputParameter: batch_size
            data:
              taskOutputParameter:
                outputParameterKey: data
                producerTask: prepare-dataset
            dtype:
              componentInputParameter: dtype
            epochs:
              componentInputParameter: epochs
            eval_steps:
              componentInputParameter: eval_steps
            export:
              componentInputParameter: export
            learning_rate:
              componentInputParameter: learning_rate
            lora_alpha:
              componentInputParameter: lora_alpha
            lora_dropout:
              componentInputParameter: lora_dropout
            lora_rank:
              componentInputParameter: lora_rank
            lora_targets:
              componentInputParameter: lora_targets
            max_steps:
              componentInputParameter: max_steps
            method:
              componentInputParameter: method
            micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            min_delta:
              componentInputParameter: min_delta
            model:
              taskOutputParameter:
                outputParameterKey: model
                producerTask: download-model
            output:
              taskOutputParameter:
                outputParameterKey: output
                producerTask: check-settings
            patience:
              componentInputParameter: patience
            pvc_name:
              componentInputParameter: pvc_name
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            seed:
              componentInputParameter: seed
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      batch_size:
        defaultValue: 8.0
        description: Rows per optimiser step.
        isOptional: true
        parameterType: NUMBER_INTEGER
      dataset:
        description: 'The rows to learn from, as CSV, JSON Lines or Parquet: s3://bucket/key,
          hf://org/name[@revision], pvc://claim/path, a file or a folder.'
        parameterType: STRING
      dataset_split:
        defaultValue: train
        description: The split of an hf:// dataset to learn from.
        isOptional: true
        parameterType: STRING
      dataset_subset:
        defaultValue: ''
        description: The subset (configuration) of an hf:// dataset that has several.
        isOptional: true
        parameterType: STRING
      dtype:
        defaultValue: auto
        description: 'Precision of the computation and the export. auto: bf16 on a
          GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
        isOptional: true
        parameterType: STRING
      epochs:
        defaultValue: 3.0
        description: Passes over the training rows.
        isOptional: true
        parameterType: NUMBER_INTEGER
      eval_dataset:
        defaultValue: ''
        description: 'Separate rows to evaluate on. Empty: hold out part of the dataset.'
        isOptional: true
        parameterType: STRING
      eval_fraction:
        defaultValue: 0.05
        description: Share of the rows held out when there is no separate evaluation
          set.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      eval_split:
        defaultValue: ''
        description: The split to evaluate on, of an hf:// eval_dataset or else of
          the dataset.
        isOptional: true
        parameterType: STRING
      eval_steps:
        defaultValue: auto
        description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
          in the run.'
        isOptional: true
        parameterType: STRING
      export:
        defaultValue: both
        description: 'Write the merged model, the adapter, or all the method has.
          One of: both, merged, adapter.'
        isOptional: true
        parameterType: STRING
      generate_samples:
        defaultValue: 32.0
        description: 'Held-out rows that both models answer. 0: none.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      hf_secret:
        defaultValue: kfp-finetune-hf
        description: Name of the Secret with the key HF_TOKEN. It need not exist.
        isOptional: true
        parameterType: STRING
      learning_rate:
        defaultValue: auto
        description: 'Peak learning rate. auto: 2e-4 for lora, 2e-5 for full.'
        isOptional: true
        parameterType: STRING
      lora_alpha:
        defaultValue: auto
        description: 'The adapter is scaled by lora_alpha / lora_rank. auto: twice
          the rank.'
        isOptional: true
        parameterType: STRING
      lora_dropout:
        defaultValue: 0.0
        description: Dropout on the adapter's input.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      lora_rank:
        defaultValue: 16.0
        description: Rank of the adapter.
        isOptional: true
        parameterType: NUMBER_INTEGER
      lora_targets:
        defaultValue: all
        description: 'Layers to adapt: all, or some of q_proj, k_proj, v_proj, o_proj,
          gate_proj, up_proj, down_proj, with commas.'
        isOptional: true
        parameterType: STRING
      max_length:
        defaultValue: auto
        description: 'Most tokens in a row. auto: the longest row, up to the model''s
          context.'
        isOptional: true
        parameterType: STRING
      max_new_tokens:
        defaultValue: auto
        description: 'Most tokens in a generated answer. auto: a quarter more than
          the longest reference, and at least 32.'
        isOptional: true
        parameterType: STRING
      max_steps:
        defaultValue: auto
        description: 'Optimiser steps, over as many epochs as they take. auto: epochs
          decides.'
        isOptional: true
        parameterType: STRING
      method:
        defaultValue: lora
        description: 'Train a small LoRA adapter, or every weight. One of: lora, full.'
        isOptional: true
        parameterType: STRING
      micro_batch_tokens:
        defaultValue: auto
        description: Most tokens computed at once. Lower it to save memory; results
          stay the same.
        isOptional: true
        parameterType: STRING
      min_delta:
        defaultValue: 0.0
        description: The drop in held-out loss that counts as progress.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_improvement:
        defaultValue: 0.0
        description: 'Relative drop in held-out loss below which the run is rejected
          (0.05 is 5 percent). 0: any drop will do.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      model:
        description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
          pvc://claim/path or a folder.'
        parameterType: STRING
      on_bad_row:
        defaultValue: fail
        description: 'Stop at an unusable row, or drop and count it. One of: fail,
          skip.'
        isOptional: true
        parameterType: STRING
      output:
        defaultValue: ''
        description: 'The folder or pvc://claim/path that receives the model and the
          report. Empty: a folder in the store, named after the model and the dataset.'
        isOptional: true
        parameterType: STRING
      patience:
        defaultValue: 3.0
        description: 'Stop after this many evaluations without progress. 0: never
          stop early.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      prompt_column:
        defaultValue: ''
        description: 'The column with the user''s message. Empty: recognise the usual
          names.'
        isOptional: true
        parameterType: STRING
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      response_column:
        defaultValue: ''
        description: The column with the answer to learn. Goes with prompt_column.
        isOptional: true
        parameterType: STRING
      s3_endpoint:
        defaultValue: ''
        description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
          or else AWS.'
        isOptional: true
        parameterType: STRING
      s3_region:
        defaultValue: ''
        description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
        isOptional: true
        parameterType: STRING
      s3_secret:
        defaultValue: kfp-finetune-s3
        description: Name of the Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
          It need not exist.
        isOptional: true
        parameterType: STRING
      seed:
        defaultValue: 0.0
        description: Seed of the row order and the adapter's start.
        isOptional: true
        parameterType: NUMBER_INTEGER
      system_prompt:
        defaultValue: ''
        description: A system message for every conversation, put before a row's own.
        isOptional: true
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-check-settings:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
        exec-deliver:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
        exec-download-dataset:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: s3_secret
        exec-download-model:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: s3_secret
        exec-evaluate:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
        exec-prepare-dataset:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
        exec-report:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
        exec-train:
          pvcMount:
          - componentInputParameter: pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pvc_name
